// The state of a running kernel.
#pragma once

#include <bit>
#include <deque>
#include <type_traits>
#include <utility>

#include "machine/overlap.h"
#include "machine/pending.h"
#include "machine/races.h"

template <class T>
using Stored = std::conditional_t<(sizeof(T) < 4), u32, T>;

inline int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class F>
void for_lanes(Mask mask, F body) {
  for (; mask; mask &= mask - 1) body(first_lane(mask));
}

template <class F>
Mask lanes_where(F test) {
  Mask mask = 0;
  for (u32 lane = 0; lane < LANES; lane++) mask |= Mask(test(lane)) << lane;
  return mask;
}

// An allocation or a variable, as a launch sees it.
struct Region {
  std::string name;
  u64 base, size;
  u8* data;
  Held allocation;  // Of global memory only.
  Shadow shadow;
  Overlap::Bytes* written = nullptr;
};

struct Counters {
  u64 instructions = 0, longest_warp = 0, flops = 0, tensor_flops = 0, tf32_flops = 0;
  u64 load_sectors = 0, store_sectors = 0, missed_sectors = 0;
  u64 unused_load_bytes = 0, unused_store_bytes = 0;  // Of those sectors.
};

// What the warps of a launch have in common. Blocks run one after the other.
struct Device {
  const Kernel& kernel;
  Overlap* overlap;
  std::deque<Region> global, shared, local, parameters;
  Clock clock;
  Counters counters;
  std::vector<u64> cached_sectors = std::vector<u64>(4096);  // A block's view of a 128 KB cache.
  std::map<u32, MemoryBarrier> memory_barriers;  // By address.
  std::map<u32, NamedBarrier> named_barriers;
  std::vector<Warpgroup> warpgroups;
  std::vector<Clock::Knowledge> wakings;  // For each warp, what its last named barrier has told it.
};

struct Warp {
  Device& device;
  u32 number;
  u8* registers;
  u64 local_offset;  // Of the first lane's local memory. The other lanes' follows it.
  Mask alive = 0, waiting = 0;
  u32 positions[LANES] = {}, barriers[LANES] = {}, copy_groups[LANES] = {};
  std::vector<PendingCopy> copies;
  u64 instructions = 0;
  Mask early = 0;    // Lanes of a dependent launch that have not passed griddepcontrol.wait.
  Mask held_up = 0;  // Lanes whose `Await` step failed in the last run.
  bool is_held_up = false;

  std::vector<PendingStore> stores;
  u32 store_groups[LANES] = {};

  std::deque<PendingProduct> products;
  u64 products_issued = 0;
  u32 product_group = 1, awaited_product_group = 0;
  std::vector<u32> producing_groups;  // For each register, the group of the wgmma that gave it its value.

  u32& producing_group(Slot slot) { return producing_groups[slot / (LANES * sizeof(u32))]; }

  template <class T>
  Stored<T>* lanes(Slot slot) const {
    return reinterpret_cast<Stored<T>*>(registers + slot);
  }

  template <class T>
  void write(Slot slot, const T* values, Mask mask) {
    T* __restrict target = lanes<T>(slot);
    if (mask == ALL_LANES)
      for (u32 lane = 0; lane < LANES; lane++) target[lane] = values[lane];
    else
      for (u32 lane = 0; lane < LANES; lane++) target[lane] = mask >> lane & 1 ? values[lane] : target[lane];
  }

  // Runs until every lane has exited, waits at a barrier or is held up. Returns whether any has moved.
  bool run();
  Site site(const Step& step, int lane) const;
  [[noreturn]] void fault(const Step& step, int lane, Result code, const std::string& what) const;

  void require_whole(const Step& step, Mask mask) const {
    if (mask != ALL_LANES) fault(step, first_lane(mask), CUDA_ERROR_LAUNCH_FAILED, "not all 32 lanes take part");
  }

 private:
  bool advance(Mask group, u32 position, u32 limit);
  void check_sums(const Step& step, Mask mask);
};

template <class F, class Call = decltype(&F::operator())>
struct Signature;

template <class F, class R, class... Operands>
struct Signature<F, R (F::*)(Operands...) const> {
  using Result = R;

  // Idle lanes compute too, so that the loop vectorises; the function must not trap on their leftovers.
  static void run(Warp& warp, const Step& step, Mask mask) {
    [&]<size_t... I>(std::index_sequence<I...>) {
      Stored<R> results[LANES];
      for (int lane = 0; lane < LANES; lane++)
        results[lane] = F()(Operands(warp.lanes<Operands>(step.slots[I + 1])[lane])...);
      warp.write(step.slots[0], results, mask);
    }(std::index_sequence_for<Operands...>());
  }
};

template <class F>
Handler lanewise(F) {
  return Signature<F>::run;
}
