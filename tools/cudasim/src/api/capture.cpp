// Stream capture, and the calls that it forbids.
#include <utility>

#include "api/streams.h"

namespace {

std::mutex mutex;
auto& capturing = *new std::vector<std::shared_ptr<Stream>>;
thread_local Capture::Mode thread_mode = Capture::Global;

template <class F>
void forbid_where(F forbids, Result code, const char* why) {
  std::lock_guard lock(mutex);
  bool is_forbidden = false;
  for (const auto& stream : capturing)
    if (forbids(*stream)) is_forbidden = stream->capture->is_invalidated = true;
  if (is_forbidden) fail(code, why);
}

bool is_own(const Capture& capture) { return capture.thread == std::this_thread::get_id(); }

Capture end_capture(Stream& stream) {
  std::erase_if(capturing, [&](const auto& each) { return each.get() == &stream; });
  return *std::exchange(stream.capture, std::nullopt);
}

void check_mode(Capture::Mode mode) {
  if (u32(mode) > Capture::Relaxed) fail(CUDA_ERROR_INVALID_VALUE, "there is no capture mode ", int(mode));
}

}  // namespace

bool capture(Stream& stream, Operation& operation) {
  std::lock_guard lock(mutex);
  if (!stream.capture) return false;
  if (stream.capture->is_invalidated)
    fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error has invalidated the capture");
  if (operation.is_pageable) {
    stream.capture->is_invalidated = true;
    fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a captured copy needs pinned memory, and this is pageable");
  }
  stream.capture->graph.operations.push_back(std::move(operation));
  return true;
}

void abandon_capture(Stream& stream) {
  std::lock_guard lock(mutex);
  if (stream.capture) end_capture(stream);
}

void forbid_if_capturing(Stream& stream) {
  forbid_where([&](Stream& each) { return &each == &stream; }, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "not permitted on a stream that is capturing");
}

void forbid_unsafe_call() {
  auto forbids = [](Stream& each) {
    if (thread_mode == Capture::Relaxed || each.capture->mode == Capture::Relaxed) return false;
    return is_own(*each.capture) || (thread_mode == Capture::Global && each.capture->mode == Capture::Global);
  };
  forbid_where(forbids, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not permitted during a capture");
}

void forbid_legacy_stream() {
  forbid_where([](Stream& each) { return each.is_blocking; }, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
               "the legacy stream would wait for a blocking stream that is capturing");
}

void forbid_any_capture() {
  forbid_where([](Stream&) { return true; }, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "not permitted while any stream is capturing");
}

API cuStreamBeginCapture_v2(Handle handle, Capture::Mode mode) {
  return guarded(Needs::Device, [&] {
    check_mode(mode);
    if (handle < 2) fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture");
    auto stream = stream_of(handle);
    std::lock_guard lock(mutex);
    if (stream->capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
    stream->capture = Capture{mode, std::this_thread::get_id()};
    capturing.push_back(stream);
  });
}

API cuStreamEndCapture(Handle handle, Handle* graph) {
  return guarded(Needs::Device, [&] {
    auto stream = stream_of(handle);
    std::lock_guard lock(mutex);
    *graph = 0;
    if (!stream->capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    Capture ended = end_capture(*stream);
    if (ended.mode != Capture::Relaxed && !is_own(ended))
      fail(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    if (ended.is_invalidated) throw Error{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, ""};
    *graph = handles.make<Graph>(std::move(ended.graph));
  });
}

API cuStreamIsCapturing(Handle handle, int* status) {
  return guarded(Needs::Device, [&] {
    auto stream = handle < 2 ? nullptr : stream_of(handle);
    std::lock_guard lock(mutex);
    if (!stream && std::ranges::any_of(capturing, &Stream::is_blocking))
      throw Error{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, ""};
    *status = stream && stream->capture ? 1 + stream->capture->is_invalidated : 0;
  });
}

API cuThreadExchangeStreamCaptureMode(Capture::Mode* mode) {
  return guarded(Needs::Driver, [&] { check_mode(*mode), std::swap(thread_mode, *mode); });
}
