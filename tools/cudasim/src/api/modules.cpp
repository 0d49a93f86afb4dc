// Entry points for modules and launches.
#include <cstring>

#include "api/streams.h"
#include "arch.h"

namespace {

constexpr int JIT_ERROR_LOG = 5, JIT_ERROR_LOG_SIZE = 6, MAX_DYNAMIC_SHARED_BYTES = 8;
constexpr int IGNORED_ATTRIBUTE = 0, PROGRAMMATIC_STREAM_SERIALIZATION = 6;

// The driver API's structures.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  Extent grid, block;
  u32 shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  u32 attribute_count;
};

Handle load(const char* image) {
  forbid_unsafe_call();
  if (!image) fail(CUDA_ERROR_INVALID_VALUE, "the image is missing");
  if (!std::strncmp(image, "\177ELF", 4)) throw Error{CUDA_ERROR_NO_BINARY_FOR_GPU, ""};
  return handles.make<Module>(image);
}

bool is_dependent(const LaunchConfig& config) {
  bool allows_overlap = false;
  for (u32 index = 0; index < config.attribute_count; index++) {
    const LaunchAttribute& attribute = config.attributes[index];
    if (attribute.id == PROGRAMMATIC_STREAM_SERIALIZATION) allows_overlap = attribute.value[0];
    else if (attribute.id != IGNORED_ATTRIBUTE)
      fail(CUDA_ERROR_NOT_SUPPORTED, "the launch attribute ", attribute.id, " is not implemented");
  }
  if (allows_overlap && arch().number < 90) fail(CUDA_ERROR_NOT_SUPPORTED, "a dependent launch needs sm_90");
  return allows_overlap;
}

// Any word that points into an allocation counts, since PTX does not say which arguments are pointers.
std::vector<Reference> references_in(const std::vector<u8>& parameters) {
  std::vector<Reference> references;
  for (u64 at = 0, word; at + sizeof word <= parameters.size(); at += sizeof word) {
    std::memcpy(&word, &parameters[at], sizeof word);
    if (Held allocation = allocation_at(word)) references.push_back({allocation, word});
  }
  return references;
}

}  // namespace

Operation launching(Handle function, Extent grid, Extent block, u32 shared_bytes, void** arguments, void** extra,
                    bool is_dependent) {
  if (extra) fail(CUDA_ERROR_NOT_SUPPORTED, "packed arguments are not implemented");
  auto kernel = handles.get<std::weak_ptr<Kernel>>(function)->lock();
  if (!kernel || kernel->module->is_unloaded) fail(CUDA_ERROR_INVALID_HANDLE, "the function's module was unloaded");
  auto launch = std::make_shared<Launch>(kernel, grid, block, shared_bytes, arguments);
  launch->is_dependent = is_dependent;
  return {.launch = launch, .references = references_in(launch->parameters)};
}

API cuModuleLoadData(Handle* module, const char* image) {
  return guarded(Needs::Context, [&] { *module = load(image); });
}

API cuModuleLoadDataEx(Handle* module, const char* image, unsigned count, const int* options, void** values) {
  return guarded(Needs::Context, [&] {
    try {
      *module = load(image);
    } catch (const Error& error) {
      auto log = std::find(options, options + count, JIT_ERROR_LOG),
           size = std::find(options, options + count, JIT_ERROR_LOG_SIZE);
      if (std::max(log, size) < options + count)
        std::snprintf(static_cast<char*>(values[log - options]), u32(u64(values[size - options])), "%s",
                      error.message.c_str());
      throw;
    }
  });
}

API cuModuleUnload(Handle module) {
  return guarded(Needs::Driver, [&] {
    forbid_unsafe_call();
    handles.get<Module>(module)->is_unloaded = true;
    handles.remove<Module>(module);
  });
}

API cuModuleGetFunction(Handle* function, Handle handle, const char* name) {
  return guarded(Needs::Device, [&] {
    auto module = handles.get<Module>(handle);
    if (!module->kernels.contains(name)) fail(CUDA_ERROR_NOT_FOUND, "there is no kernel ", name);
    *function = handles.make<std::weak_ptr<Kernel>>(std::shared_ptr<Kernel>(module, &module->kernels[name]));
  });
}

API cuModuleGetGlobal_v2(u64* base, u64* size, Handle handle, const char* name) {
  return guarded(Needs::Device, [&] {
    auto& globals = handles.get<Module>(handle)->globals;
    if (!globals.contains(name)) throw Error{CUDA_ERROR_NOT_FOUND, ""};
    if (base) *base = globals[name]->base;
    if (size) *size = globals[name]->size;
  });
}

API cuFuncSetAttribute(Handle function, int which, int value) {
  return guarded(Needs::Device, [&] {
    auto kernel = handles.get<std::weak_ptr<Kernel>>(function)->lock();
    if (!kernel || which != MAX_DYNAMIC_SHARED_BYTES)
      fail(CUDA_ERROR_NOT_SUPPORTED, "cannot set the attribute ", which);
    if (value < 0 || kernel->shared.bytes + value > arch().most_shared_bytes)
      fail(CUDA_ERROR_INVALID_VALUE, kernel->name, " cannot have ", value, " bytes of dynamic shared memory");
    kernel->dynamic_shared_limit = value;
  });
}

API cuLaunchKernel(Handle function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y, u32 block_z,
                   u32 shared_bytes, Handle stream, void** arguments, void** extra) {
  return enqueued(stream, [&] {
    return launching(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, arguments, extra);
  });
}

API cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** arguments, void** extra) {
  return enqueued(config->stream, [&] {
    return launching(function, config->grid, config->block, config->shared_bytes, arguments, extra,
                     is_dependent(*config));
  });
}
