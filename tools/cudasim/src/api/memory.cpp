// Entry points that allocate and free.
#include <cstring>

#include "api/streams.h"

namespace {

constexpr unsigned WRITE_COMBINED = 4;

struct Pool {
  int device;
};

// The start of the driver API's structure.
struct PoolProperties {
  int allocation_type, handle_types, location_type, device;
};

u64 allocate_now(u64 size, Place place) {
  forbid_unsafe_call();
  return allocate(size, place, current_device())->base;
}

// Only memory from a pool is released without waiting for the device.
void release_now(u64 base, std::initializer_list<Place> allowed) {
  forbid_unsafe_call();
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

API cuMemGetInfo_v2(u64* free, u64* total) {
  return guarded(Needs::Context, [&] {
    *total = memory_capacity;
    *free = *total - std::min(*total, device_bytes());
  });
}

API cuMemAlloc_v2(u64* base, u64 size) {
  return guarded(Needs::Context, [&] { *base = allocate_now(size, Place::Device); });
}
API cuMemFree_v2(u64 base) {
  return guarded(Needs::Device, [&] { release_now(base, {Place::Device, Place::Pool, Place::Managed}); });
}
API cuMemFreeHost(u64 base) {
  return guarded(Needs::Device, [&] { release_now(base, {Place::Pinned, Place::WriteCombined}); });
}
API cuMemHostRegister_v2(void* data, u64 size, unsigned) {
  return guarded(Needs::Context, [&] { forbid_unsafe_call(), register_host_memory(data, size); });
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
  return guarded(Needs::Context, [&] { *base = allocate_now(size, Place::Managed); });
}

API cuMemHostAlloc(u64* base, u64 size, unsigned flags) {
  Place place = flags & WRITE_COMBINED ? Place::WriteCombined : Place::Pinned;
  return guarded(Needs::Context, [&] { *base = size ? allocate_now(size, place) : 0; });
}

API cuMemAllocHost_v2(u64* base, u64 size) { return cuMemHostAlloc(base, size, 0); }

API cuMemHostGetDevicePointer_v2(u64* device, u64 host, unsigned) {
  return guarded(Needs::Context, [&] { allocation_holding(*device = host, 1); });
}

API cuMemPrefetchAsync(u64 base, u64 size, int, Handle stream) {
  return guarded(Needs::Device, [&] { stream_of(stream), allocation_holding(base, size); });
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
    forbid_if_capturing(*stream_of(stream));
    int device = handles.get<Pool>(pool)->device;
    *base = size ? allocate(size, Place::Pool, device)->base : 0;
  });
}

API cuMemFreeAsync(u64 base, Handle handle) {
  return guarded(Needs::Device, [&] {
    auto stream = stream_of(handle);
    forbid_if_capturing(*stream);
    if (base) allocation_holding(base, 1), stream->submit([=] { release(base); }, false);
  });
}
