// Entry points that allocate, copy and fill.
#include <cstring>

#include "api.h"
#include "log.h"

namespace {

constexpr unsigned WRITE_COMBINED = 4;

struct Pool {
  int device;
};

// The start of the driver API's structure.
struct PoolProperties {
  int allocation_type, handle_types, location_type, device;
};

// Looked up when the work is submitted, and again when it runs: the memory may be gone by then.
u8* bytes_at(u64 address, u64 size) {
  Held allocation = allocation_holding(address, size);
  return allocation->data + (address - allocation->base);
}

const char* place_of(u64 address, u64 size) { return allocation_holding(address, size)->place_name(); }

// Only memory from a pool is released without waiting for the device.
void release_now(u64 base, std::initializer_list<Place> allowed) {
  if (!base) return;
  Held allocation = allocation_holding(base, 1);
  if (std::find(allowed.begin(), allowed.end(), allocation->place) == allowed.end())
    fail(CUDA_ERROR_INVALID_VALUE, "this call does not release ", allocation->place_name(), " memory");
  if (allocation->place != Place::Pool) queue().wait(queue().mark());
  release(base);
}

Result on_pool(Handle pool) {
  return guarded(Needs::Driver, [&] { handles.get<Pool>(pool); });
}

}  // namespace

Work copying(u64 target, u64 source, u64 size) {
  if (!size) return [] {};
  std::string places = text_field("from", place_of(source, size)) + text_field("to", place_of(target, size));
  if (target < source + size && source < target + size && source != target)
    fail(CUDA_ERROR_INVALID_VALUE, "the ranges overlap");
  return [=] {
    Held kept[] = {allocation_holding(target, size), allocation_holding(source, size)};
    std::memmove(bytes_at(target, size), bytes_at(source, size), size);
    record("copy", places, field("bytes", size));
  };
}

Work uploading(u64 target, const void* source, u64 size) {
  if (!size) return [] {};
  std::string places = text_field("from", "host") + text_field("to", place_of(target, size));
  return [=, staged = std::string(static_cast<const char*>(source), size)] {
    Held kept = allocation_holding(target, size);
    staged.copy(reinterpret_cast<char*>(bytes_at(target, size)), size);
    record("copy", places, field("bytes", size));
  };
}

Work filling(u64 target, u32 pattern, u32 pattern_size, u64 count) {
  u64 size = count * pattern_size;
  if (!size) return [] {};
  if (target % pattern_size) fail(CUDA_ERROR_INVALID_VALUE, "the target is misaligned");
  allocation_holding(target, size);
  return [=] {
    Held kept = allocation_holding(target, size);
    u8* bytes = bytes_at(target, size);
    for (u64 at = 0; at < size; at++) bytes[at] = pattern >> 8 * (at & (pattern_size - 1));
    record("fill", field("bytes", size));
  };
}

API cuMemAlloc(u64* base, u64 size) {
  return guarded(Needs::Context, [&] { *base = allocate(size, Place::Device, current_device())->base; });
}
API cuMemFree(u64 base) {
  return guarded(Needs::Device, [&] { release_now(base, {Place::Device, Place::Pool, Place::Managed}); });
}
API cuMemFreeHost(u64 base) {
  return guarded(Needs::Device, [&] { release_now(base, {Place::Pinned, Place::WriteCombined}); });
}
API cuMemHostRegister(void* data, u64 size, unsigned) {
  return guarded(Needs::Context, [&] { register_host_memory(data, size); });
}
// IREE unregisters a range that it has failed to register, as when two ranks load the same weights, and ignores the
// error that the first rank then gets. A later use of the range is still a fault.
API cuMemHostUnregister(u64 base) {
  return guarded(Needs::Device, [&] {
    Held found = allocation_before(base);
    if (!found || found->base != base) throw Error{CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, ""};
    release_now(base, {Place::Registered});
  });
}

API cuMemAllocManaged(u64* base, u64 size, unsigned) {
  return guarded(Needs::Context, [&] { *base = allocate(size, Place::Managed, current_device())->base; });
}

API cuMemHostAlloc(u64* base, u64 size, unsigned flags) {
  Place place = flags & WRITE_COMBINED ? Place::WriteCombined : Place::Pinned;
  return guarded(Needs::Context, [&] { *base = size ? allocate(size, place, current_device())->base : 0; });
}

API cuMemHostGetDevicePointer(u64* device, u64 host, unsigned) {
  return guarded(Needs::Context, [&] { allocation_holding(*device = host, 1); });
}

API cuMemPrefetchAsync(u64 base, u64 size, int, Handle stream) {
  return guarded(Needs::Device, [&] { check_stream(stream), allocation_holding(base, size); });
}

API cuMemPoolCreate(Handle* pool, const PoolProperties* properties) {
  return guarded(Needs::Device, [&] { *pool = handles.make<Pool>(properties->device); });
}
API cuMemPoolDestroy(Handle pool) {
  return guarded(Needs::Driver, [&] { handles.remove<Pool>(pool); });
}
API cuMemPoolSetAccess(Handle pool, const void*, u64) { return on_pool(pool); }
API cuMemPoolSetAttribute(Handle pool, int, void*) { return on_pool(pool); }
API cuMemPoolTrimTo(Handle pool, u64) { return on_pool(pool); }

// The first three attributes are 32-bit flags, and the rest are 64-bit statistics. None is kept.
API cuMemPoolGetAttribute(Handle pool, int which, void* value) {
  return std::memset(value, 0, which <= 3 ? 4 : 8), on_pool(pool);
}

API cuMemAllocFromPoolAsync(u64* base, u64 size, Handle pool, Handle stream) {
  return guarded(Needs::Device, [&] {
    check_stream(stream);
    int device = handles.get<Pool>(pool)->device;
    *base = size ? allocate(size, Place::Pool, device)->base : 0;
  });
}

API cuMemFreeAsync(u64 base, Handle stream) {
  return guarded(Needs::Device, [&] {
    check_stream(stream);
    if (base) allocation_holding(base, 1), queue().submit([=] { release(base); }, false);
  });
}

API cuMemcpyAsync(u64 target, u64 source, u64 size, Handle stream) {
  return enqueued(stream, [&] { return copying(target, source, size); });
}

API cuMemcpyHtoDAsync(u64 target, const void* source, u64 size, Handle stream) {
  return enqueued(stream, [&] { return uploading(target, source, size); });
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
