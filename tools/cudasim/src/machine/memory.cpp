#include "machine/memory.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "log.h"

namespace {

constexpr u64 ALIGNMENT = 256, GAP = 1ull << 35;

std::mutex mutex;
auto& live = *new std::map<u64, Held>;  // Never destroyed: the device thread outlives main.
u64 allocation_count = 0;
u64 used_bytes = 0;

bool is_on_device(Place place) { return place == Place::Device || place == Place::Pool; }

Held add(u64 base, u64 size, u8* data, Place place, int device) {
  Held allocation(new Allocation{base, size, data, place});
  record("allocate", text_field("place", allocation->place_name()), field("bytes", size), field("device", device));
  std::lock_guard lock(mutex);
  if (is_on_device(place)) used_bytes += size;
  return live[base] = allocation;
}

// Far from its neighbours, not used again for a long time, and aligned no better than CUDA promises.
u64 fresh_device_address(u64 size) {
  std::lock_guard lock(mutex);
  u64 address = DEVICE_BASE + ++allocation_count % (1 << 20) * GAP + ALIGNMENT;
  allocation_count += size / (GAP / 2);
  return address;
}

}  // namespace

Allocation::~Allocation() {
  if (place != Place::Registered) std::free(data);
}

const char* Allocation::place_name() const {
  static const char* const names[] = {"device", "pool", "managed", "pinned", "write-combined", "registered"};
  return names[int(place)];
}

u64 device_bytes() {
  std::lock_guard lock(mutex);
  return used_bytes;
}

Held allocate(u64 size, Place place, int device) {
  if (!size) fail(CUDA_ERROR_INVALID_VALUE, "an allocation of 0 bytes");
  void* data = nullptr;
  bool is_full = is_on_device(place) && device_bytes() + size > memory_capacity;
  if (is_full || posix_memalign(&data, ALIGNMENT, size)) fail(CUDA_ERROR_OUT_OF_MEMORY, size, " bytes");
  poison(data, size);
  u64 base = is_on_device(place) ? fresh_device_address(size) : u64(data);
  return add(base, size, static_cast<u8*>(data), place, device);
}

void register_host_memory(void* data, u64 size) {
  if (!data || !size) fail(CUDA_ERROR_INVALID_VALUE, "an empty host range");
  Held other = allocation_before(u64(data) + size - 1);
  if (other && other->base + other->size > u64(data)) throw Error{CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, ""};
  add(u64(data), size, static_cast<u8*>(data), Place::Registered, 0);
}

void release(u64 base) {
  std::lock_guard lock(mutex);
  auto removed = live.extract(base);
  if (!removed) fail(CUDA_ERROR_INVALID_VALUE, "no live allocation starts at ", hex(base));
  Allocation& allocation = *removed.mapped();
  allocation.is_released = true;
  if (is_on_device(allocation.place)) used_bytes -= allocation.size;
  record("free", text_field("place", allocation.place_name()), field("bytes", allocation.size));
}

Held allocation_before(u64 address) {
  std::lock_guard lock(mutex);
  auto after = live.upper_bound(address);
  return after == live.begin() ? nullptr : std::prev(after)->second;
}

Held allocation_at(u64 address) {
  Held found = allocation_before(address);
  return found && address - found->base < found->size ? found : nullptr;
}

Held allocation_holding(u64 address, u64 size) {
  Held found = allocation_before(address);
  if (!found || size > found->size || address - found->base > found->size - size)
    fail(CUDA_ERROR_INVALID_VALUE, "no live allocation holds the ", size, " bytes at ", hex(address));
  return found;
}

void poison(void* data, u64 size) {
  // Sampling leaves results unwritten, and later kernels should not take their paths for NaN.
  u16 pattern = sampled_blocks ? 0 : u16(POISON);
  std::fill_n(static_cast<u16*>(data), size / 2, pattern);
  if (size % 2) static_cast<u8*>(data)[size - 1] = u8(pattern);
}
