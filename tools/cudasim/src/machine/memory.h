// The allocations that kernels and copies may touch.
#pragma once

#include <atomic>
#include <memory>

#include "common.h"

// No CPU maps these addresses, so the host crashes if it follows a device pointer.
constexpr u64 DEVICE_BASE = 0x70ull << 56, SHARED_BASE = 0x71ull << 56, LOCAL_BASE = 0x72ull << 56;
constexpr u64 PARAM_BASE = 0x73ull << 56;
// A NaN in every float type, and a wild index in every integer type.
constexpr u64 POISON = 0x7fff7fff7fff7fff;

enum class Place { Device, Pool, Managed, Pinned, WriteCombined, Registered };

struct Allocation {
  u64 base, size;
  u8* data;
  Place place;
  std::atomic<bool> is_released = false;

  ~Allocation();
  const char* place_name() const;
};

// Its holder keeps the bytes alive, even after they are released.
using Held = std::shared_ptr<Allocation>;

Held allocate(u64 size, Place place, int device = 0);
// The bytes of live allocations that count against the capacity.
u64 device_bytes();
void register_host_memory(void* data, u64 size);
void release(u64 base);
// The live allocation that starts at or last before the address, if any.
Held allocation_before(u64 address);
// The live allocation that holds the address, if any.
Held allocation_at(u64 address);
// Fails unless one live allocation holds the whole range.
Held allocation_holding(u64 address, u64 size);
void poison(void* data, u64 size);
