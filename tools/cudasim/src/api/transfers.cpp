// Entry points that copy and fill.
#include <cstring>

#include "api/streams.h"
#include "log.h"

namespace {

// Looked up when the work is submitted, and again when it runs: the memory may be gone by then.
u8* bytes_at(u64 address, u64 size) {
  Held allocation = allocation_holding(address, size);
  return allocation->data + (address - allocation->base);
}

const char* place_of(u64 address, u64 size) { return allocation_holding(address, size)->place_name(); }

Reference reference_to(u64 address, u64 size) { return {allocation_holding(address, size), address}; }

bool is_pageable(const void* host) {
  if (!host || u64(host) >= DEVICE_BASE) fail(CUDA_ERROR_INVALID_VALUE, hex(u64(host)), " is no address of the host");
  return !allocation_at(u64(host));
}

// Pinned memory is read when the copy runs, and pageable memory at once.
Operation from_host(u64 target, const void* source, u64 size) {
  return size && is_pageable(source) ? uploading(target, source, size) : copying(target, u64(source), size);
}

Operation to_host(void* target, u64 source, u64 size) {
  if (!size || !is_pageable(target)) return copying(u64(target), source, size);
  std::string places = text_field("from", place_of(source, size)) + text_field("to", "host");
  auto work = [=] {
    Held kept = allocation_holding(source, size);
    std::memcpy(target, bytes_at(source, size), size);
    record("copy", places, field("bytes", size));
  };
  return {.work = work, .is_pageable = true};
}

// A copy without a stream takes the legacy one.
template <class F>
Result at_once(bool waits, F make_operation, const char* name = __builtin_FUNCTION()) {
  auto run = [&] {
    auto stream = stream_of(0);
    forbid_unsafe_call();
    enqueue(*stream, make_operation());
    if (waits) synchronize(*stream);
  };
  return guarded(Needs::Context, run, name);
}

}  // namespace

Operation copying(u64 target, u64 source, u64 size) {
  if (!size) return {};
  std::string places = text_field("from", place_of(source, size)) + text_field("to", place_of(target, size));
  if (target < source + size && source < target + size && source != target)
    fail(CUDA_ERROR_INVALID_VALUE, "the ranges overlap");
  auto work = [=] {
    Held kept[] = {allocation_holding(target, size), allocation_holding(source, size)};
    std::memmove(bytes_at(target, size), bytes_at(source, size), size);
    record("copy", places, field("bytes", size));
  };
  return {.work = work, .references = {reference_to(target, size), reference_to(source, size)}};
}

Operation uploading(u64 target, const void* source, u64 size) {
  if (!size) return {};
  std::string places = text_field("from", "host") + text_field("to", place_of(target, size));
  auto work = [=, staged = std::string(static_cast<const char*>(source), size)] {
    Held kept = allocation_holding(target, size);
    staged.copy(reinterpret_cast<char*>(bytes_at(target, size)), size);
    record("copy", places, field("bytes", size));
  };
  return {.work = std::move(work), .references = {reference_to(target, size)}, .is_pageable = true};
}

Operation filling(u64 target, u32 pattern, u32 pattern_size, u64 count) {
  u64 size = count * pattern_size;
  if (!size) return {};
  if (target % pattern_size) fail(CUDA_ERROR_INVALID_VALUE, "the target is misaligned");
  auto work = [=] {
    Held kept = allocation_holding(target, size);
    u8* bytes = bytes_at(target, size);
    for (u64 at = 0; at < size; at++) bytes[at] = pattern >> 8 * (at & (pattern_size - 1));
    record("fill", field("bytes", size));
  };
  return {.work = work, .references = {reference_to(target, size)}};
}

API cuMemcpyHtoD_v2(u64 target, const void* source, u64 size) {
  return at_once(true, [&] { return from_host(target, source, size); });
}
API cuMemcpyDtoH_v2(void* target, u64 source, u64 size) {
  return at_once(true, [&] { return to_host(target, source, size); });
}
API cuMemcpyDtoD_v2(u64 target, u64 source, u64 size) {
  return at_once(false, [&] { return copying(target, source, size); });
}

API cuMemcpyAsync(u64 target, u64 source, u64 size, Handle stream) {
  return enqueued(stream, [&] { return copying(target, source, size); });
}
API cuMemcpyDtoDAsync_v2(u64 target, u64 source, u64 size, Handle stream) {
  return enqueued(stream, [&] { return copying(target, source, size); });
}
API cuMemcpyHtoDAsync_v2(u64 target, const void* source, u64 size, Handle stream) {
  return enqueued(stream, [&] { return from_host(target, source, size); });
}

// A copy into pageable memory has ended when the call returns.
API cuMemcpyDtoHAsync_v2(void* target, u64 source, u64 size, Handle handle) {
  return guarded(Needs::Device, [&] {
    auto stream = stream_of(handle);
    Operation operation = to_host(target, source, size);
    enqueue(*stream, operation);
    if (operation.is_pageable) synchronize(*stream);
  });
}

API cuMemsetD8Async(u64 target, u8 value, u64 count, Handle stream) {
  return enqueued(stream, [&] { return filling(target, value, 1, count); });
}
API cuMemsetD16Async(u64 target, u16 value, u64 count, Handle stream) {
  return enqueued(stream, [&] { return filling(target, value, 2, count); });
}
API cuMemsetD32Async(u64 target, u32 value, u64 count, Handle stream) {
  return enqueued(stream, [&] { return filling(target, value, 4, count); });
}
