// Entry points for graphs.
#include "api/streams.h"
#include "log.h"

namespace {

constexpr int HOST_MEMORY = 1;

struct Instance : Graph {
  std::vector<std::shared_ptr<Event>> events;

  explicit Instance(const Graph& graph) : Graph(graph) {
    for (const Operation& operation : operations)
      if (operation.event) events.push_back(operation.event);
  }
};

// The driver API's structures.
struct KernelNode {
  Handle function;
  Extent grid, block;
  u32 shared_bytes;
  void **arguments, **extra;
};

struct FillNode {
  u64 target, pitch;
  u32 pattern, pattern_size;
  u64 width, height;
};

struct CopyNode {
  struct {
    u64 x, y, z, level;
    int memory;
    const char* host;
    u64 device, array, reserved, pitch, height;
  } source, target;
  u64 width, height, depth;
};

template <class F>
Result add_node(Handle* node, Handle graph, F make_node, const char* name = __builtin_FUNCTION()) {
  auto add = [&] {
    auto& nodes = handles.get<Graph>(graph)->operations;
    nodes.push_back(make_node());
    *node = nodes.size();
  };
  return guarded(Needs::Device, add, name);
}

void require_flat(bool is_flat) {
  if (!is_flat) fail(CUDA_ERROR_NOT_SUPPORTED, "only one-dimensional nodes that write to the device are implemented");
}

// A GPU would go on with whatever lies at the address now.
void check_alive(const Operation& operation, size_t index) {
  auto culprit = [&] {
    return join("node ", index, " of the graph, ",
                operation.launch ? "the kernel " + operation.launch->kernel->name : "a copy or fill");
  };
  for (const Reference& reference : operation.references)
    if (reference.is_freed())
      fail(CUDA_ERROR_ILLEGAL_ADDRESS, culprit(), ", uses memory at ", hex(reference.address), " that has been freed");
  if (operation.launch && operation.launch->kernel->module->is_unloaded)
    fail(CUDA_ERROR_INVALID_HANDLE, culprit(), ", is of a module that has been unloaded");
}

void replay(const Graph& graph) {
  auto launches = std::ranges::count_if(graph.operations, [](const Operation& each) { return bool(each.launch); });
  record("graph", field("nodes", graph.operations.size()), field("launches", launches));
  auto is_dependent = [](const Operation& each) { return each.launch && each.launch->is_dependent; };
  bool may_overlap = std::ranges::any_of(graph.operations, is_dependent);
  Overlap overlap;
  for (const Operation& operation : graph.operations) {
    if (operation.work) operation.work();
    if (operation.launch) operation.launch->run(may_overlap ? &overlap : nullptr);
  }
  overlap.check("a kernel of the graph");
}

void instantiate(Handle* instance, Handle graph) {
  forbid_unsafe_call();
  *instance = handles.make<Instance>(*handles.get<Graph>(graph));
}

}  // namespace

API cuGraphCreate(Handle* graph, unsigned) {
  return guarded(Needs::Device, [&] { *graph = handles.make<Graph>(); });
}
API cuGraphDestroy(Handle graph) { return destroy<Graph>(graph); }
API cuGraphExecDestroy(Handle instance) {
  return guarded(Needs::Driver, [&] { forbid_unsafe_call(), handles.remove<Instance>(instance); });
}

API cuGraphAddEmptyNode(Handle* node, Handle graph, const Handle*, u64) {
  return add_node(node, graph, [] { return Operation(); });
}

API cuGraphAddEventRecordNode(Handle* node, Handle graph, const Handle*, u64, Handle event) {
  return add_node(node, graph, [&] { return Operation{.event = handles.get<Event>(event)}; });
}

API cuGraphAddKernelNode(Handle* node, Handle graph, const Handle*, u64, const KernelNode* k) {
  return add_node(node, graph,
                  [&] { return launching(k->function, k->grid, k->block, k->shared_bytes, k->arguments, k->extra); });
}

API cuGraphAddMemsetNode(Handle* node, Handle graph, const Handle*, u64, const FillNode* fill, Handle) {
  return add_node(node, graph, [&] {
    require_flat(fill->height == 1);
    return filling(fill->target, fill->pattern, fill->pattern_size, fill->width);
  });
}

API cuGraphAddMemcpyNode(Handle* node, Handle graph, const Handle*, u64, const CopyNode* copy, Handle) {
  return add_node(node, graph, [&] {
    auto [source, target, width, height, depth] = *copy;
    require_flat(height == 1 && depth == 1 && target.memory != HOST_MEMORY);
    if (source.memory == HOST_MEMORY) return uploading(target.device + target.x, source.host + source.x, width);
    return copying(target.device + target.x, source.device + source.x, width);
  });
}

API cuGraphGetNodes(Handle graph, Handle* nodes, u64* count) {
  return guarded(Needs::Device, [&] {
    u64 all = handles.get<Graph>(graph)->operations.size();
    *count = nodes ? std::min(*count, all) : all;
    for (u64 index = 0; nodes && index < *count; index++) nodes[index] = index + 1;
  });
}

API cuGraphInstantiate_v2(Handle* instance, Handle graph, Handle*, char*, u64) {
  return guarded(Needs::Device, [&] { instantiate(instance, graph); });
}
API cuGraphInstantiateWithFlags(Handle* instance, Handle graph, u64) {
  return guarded(Needs::Context, [&] { instantiate(instance, graph); });
}

API cuGraphUpload(Handle instance, Handle stream) {
  return guarded(Needs::Device, [&] { forbid_if_capturing(*stream_of(stream)), handles.get<Instance>(instance); });
}

API cuGraphLaunch(Handle instance, Handle handle) {
  return guarded(Needs::Device, [&] {
    auto stream = stream_of(handle);
    auto graph = handles.get<Instance>(instance);
    forbid_if_capturing(*stream);
    if (!is_stubbed) {
      for (size_t index = 0; index < graph->operations.size(); index++) check_alive(graph->operations[index], index);
      stream->end_overlap();
      stream->submit([graph] { replay(*graph); });
    }
    for (const auto& event : graph->events) event->mark = stream->mark.load();
  });
}
