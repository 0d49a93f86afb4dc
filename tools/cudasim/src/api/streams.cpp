// Entry points for streams and events.
#include "api/streams.h"

namespace {

constexpr Handle PER_THREAD_STREAM = 2;
constexpr unsigned NON_BLOCKING = 1;

const auto& legacy_stream = *new auto(std::make_shared<Stream>(true));

u64 end_of(Stream& stream) { return &stream == legacy_stream.get() ? queue().mark() : stream.mark.load(); }

void require_reached(u64 mark) {
  forbid_unsafe_call();
  if (!queue().has_reached(mark)) throw Error{CUDA_ERROR_NOT_READY, ""};
}

}  // namespace

// The handles 0 to 2 name default streams, which belong to the thread's context.
std::shared_ptr<Stream> stream_of(Handle handle) {
  if (handle > PER_THREAD_STREAM) return handles.get<Stream>(handle);
  if (context_stack.empty()) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  thread_local auto own = std::make_shared<Stream>(true);
  if (handle == PER_THREAD_STREAM) return own;
  forbid_legacy_stream();
  return legacy_stream;
}

void enqueue(Stream& stream, Operation operation) {
  if (capture(stream, operation)) return;
  if (operation.work) stream.end_overlap(), stream.submit(std::move(operation.work), !operation.is_on_host);
  if (!operation.launch || is_stubbed) return;
  std::shared_ptr<Overlap> overlap = stream.overlap;
  if (!overlap || !operation.launch->is_dependent || queue().is_awaited(stream.mark))
    stream.overlap = overlap = std::make_shared<Overlap>();
  stream.submit([launch = operation.launch, overlap] {
    launch->run(overlap.get());
    overlap->check("a kernel that it may overlap");
  });
}

void synchronize(Stream& stream) {
  forbid_if_capturing(stream);
  forbid_unsafe_call();
  queue().wait(end_of(stream));
}

API cuStreamCreate(Handle* stream, unsigned flags) {
  return guarded(Needs::Context, [&] {
    if (flags > NON_BLOCKING) fail(CUDA_ERROR_INVALID_VALUE, "unknown flags");
    *stream = handles.make<Stream>(flags != NON_BLOCKING);
  });
}

API cuStreamDestroy_v2(Handle stream) {
  return guarded(Needs::Driver, [&] { abandon_capture(*handles.get<Stream>(stream)), handles.remove<Stream>(stream); });
}

API cuStreamSynchronize(Handle stream) {
  return guarded(Needs::Device, [&] { synchronize(*stream_of(stream)); });
}

API cuStreamQuery(Handle handle) {
  return guarded(Needs::Device, [&] {
    auto stream = stream_of(handle);
    forbid_if_capturing(*stream);
    require_reached(end_of(*stream));
  });
}

API cuLaunchHostFunc(Handle stream, void (*function)(void*), void* argument) {
  return enqueued(stream, [&] { return Operation{.work = [=] { function(argument); }, .is_on_host = true}; });
}

// All streams share one queue, so whatever the event marks is ahead already.
API cuStreamWaitEvent(Handle handle, Handle event, unsigned) {
  return guarded(Needs::Device, [&] {
    auto stream = stream_of(handle);
    forbid_if_capturing(*stream);
    stream->advance(handles.get<Event>(event)->mark);
  });
}

API cuEventCreate(Handle* event, unsigned) {
  return guarded(Needs::Context, [&] { *event = handles.make<Event>(); });
}
API cuEventDestroy_v2(Handle event) { return destroy<Event>(event); }
API cuEventSynchronize(Handle event) {
  return guarded(Needs::Device, [&] { forbid_unsafe_call(), queue().wait(handles.get<Event>(event)->mark); });
}
API cuEventQuery(Handle event) {
  return guarded(Needs::Device, [&] { require_reached(handles.get<Event>(event)->mark); });
}

API cuEventRecord(Handle event, Handle handle) {
  return guarded(Needs::Device, [&] {
    auto stream = stream_of(handle);
    forbid_if_capturing(*stream);
    handles.get<Event>(event)->mark = end_of(*stream);
  });
}

API cuEventElapsedTime(float*, Handle, Handle) {
  return guarded(Needs::Device, [] { fail(CUDA_ERROR_NOT_SUPPORTED, "a simulated device keeps no time"); });
}
