// Barriers of a block, named barriers, mbarriers, and the wait for earlier kernels.
#include "instructions/barriers.h"

#include "instructions/decoder.h"
#include "machine/addresses.h"

namespace {

constexpr u32 NAMED_BARRIERS = 16, MOST_ARRIVALS = (1 << 20) - 1;

void require(bool holds, const Warp& warp, const Step& step, int lane, const char* otherwise) {
  if (!holds) warp.fault(step, lane, CUDA_ERROR_LAUNCH_FAILED, otherwise);
}

// Slots: the barrier's number, its count of threads. With `detail` the warp goes to sleep there.
void arrive_at_named(Warp& warp, const Step& step, Mask mask) {
  int lane = first_lane(mask);
  u32 number = warp.lanes<u32>(step.slots[0])[lane], count = warp.lanes<u32>(step.slots[1])[lane];
  require(number < NAMED_BARRIERS, warp, step, lane, "a block has only 16 barriers");
  require(count && count % LANES == 0, warp, step, lane, "the barrier's count is no multiple of 32");
  NamedBarrier& barrier = warp.device.named_barriers[number];
  require(!barrier.threads || barrier.expected == count, warp, step, lane, "the warps disagree on the barrier's count");
  barrier.expected = count;
  barrier.sleepers |= step.detail << warp.number;
  warp.device.clock.release(barrier.arriving);
  if ((barrier.threads += LANES) < count) return;
  for_lanes(barrier.sleepers, [&](int sleeper) { warp.device.wakings[sleeper] = barrier.arriving; });
  barrier = {};
}

void await_named(Warp& warp, const Step& step, Mask mask) {
  u32 number = warp.lanes<u32>(step.slots[0])[first_lane(mask)];
  warp.is_held_up = warp.device.named_barriers[number].sleepers >> warp.number & 1;
  if (!warp.is_held_up) warp.device.clock.acquire(warp.device.wakings[warp.number]);
}

void decode_block_barrier(Decoder& d) {
  d.take("cta");
  bool is_aligned = d.take("aligned") || d.opcode == "bar", sleeps = d.take("sync");
  if (!sleeps && !d.take("arrive")) d.reject();
  if (d.argument_count() == 2) {
    Slot number = d.in(0, U32);
    d.emit_aligned(arrive_at_named, {number, d.in(1, U32)}).detail = sleeps;
    if (sleeps) d.emit(await_named, {number}).flow = Flow::Await;
    return;
  }
  if (!sleeps || d.argument(0).kind != Argument::Integer) d.reject();
  Step& step = d.emit(nullptr, {});
  step.flow = Flow::Barrier;
  // Threads meet if they wait with the same key. At an aligned barrier, they must be at the same instruction.
  step.detail = is_aligned ? NAMED_BARRIERS + d.kernel.steps.size() : d.argument(0).value;
}

u32 key_of(Warp& warp, const Step& step, int lane, Space space, u64 address) {
  Range range = locate(warp, step, lane, space, address, sizeof(u64), sizeof(u64), Use::Write);
  require(!range.region->allocation, warp, step, lane, "an mbarrier must be in shared memory");
  return range.region->base + range.offset;
}

// The steps of an mbarrier have these slots: a result, an operand, the address.
u64 address_in(const Warp& warp, const Step& step, int lane) {
  return warp.lanes<u64>(step.slots[2])[lane] + step.offset;
}

MemoryBarrier& barrier_of(Warp& warp, const Step& step, int lane) {
  return memory_barrier_at(warp, step, lane, step.space, address_in(warp, step, lane));
}

void initialise(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) {
    u32 count = warp.lanes<u32>(step.slots[1])[lane];
    u32 key = key_of(warp, step, lane, step.space, address_in(warp, step, lane));
    require(count && count <= MOST_ARRIVALS, warp, step, lane, "the mbarrier's count is out of range");
    u32 agent = Clock::WARPS + key / sizeof(u64) % (Clock::AGENTS - Clock::WARPS);
    warp.device.memory_barriers[key] = {count, count, warp.device.clock.now, agent};
  });
}

void invalidate(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) {
    warp.device.memory_barriers.erase(key_of(warp, step, lane, step.space, address_in(warp, step, lane)));
  });
}

void expect_bytes(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) {
    u32 bytes = warp.lanes<u32>(step.slots[1])[lane];
    require(bytes <= MOST_ARRIVALS, warp, step, lane, "the mbarrier cannot expect so many bytes");
    MemoryBarrier& barrier = barrier_of(warp, step, lane);
    barrier.bytes += bytes;
    barrier.settle();
  });
}

// The result, which a program treats as opaque, is the phase.
void arrive(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) {
    MemoryBarrier& barrier = barrier_of(warp, step, lane);
    u32 count = warp.lanes<u32>(step.slots[1])[lane];
    require(count <= barrier.missing, warp, step, lane, "the mbarrier gets more arrivals than its phase expects");
    warp.lanes<u64>(step.slots[0])[lane] = barrier.phase;
    warp.device.clock.release(barrier.arriving);
    barrier.missing -= count;
    barrier.settle();
  });
}

// The operand is a phase, of which only the parity counts. try_wait may sleep, and here it does so until it succeeds.
void await_phase(Warp& warp, const Step& step, Mask mask) {
  Clock& clock = warp.device.clock;
  const u32* phases = warp.lanes<u32>(step.slots[1]);
  for (Mask left = mask; left;) {
    int first = first_lane(left);
    left &= lanes_where([&](u32 lane) {
      return (address_in(warp, step, lane) != address_in(warp, step, first)) | (phases[lane] != phases[first]);
    });
    MemoryBarrier& barrier = barrier_of(warp, step, first);
    if ((warp.is_held_up = barrier.phase % 2 == phases[first] % 2)) return;
    if (!barrier.landed.empty()) {
      u32 turn = barrier.arrived[barrier.agent] = barrier.arriving[barrier.agent] = clock.new_turn(barrier.agent);
      for (const Range& range : barrier.landed) range.region->shadow.end_copy(turn, range.offset, range.bytes);
      barrier.landed.clear();
    }
    clock.acquire(barrier.arrived);
  }
  for_lanes(mask, [&](int lane) { warp.lanes<u32>(step.slots[0])[lane] = true; });
}

void decode_memory_barrier(Decoder& d) {
  std::string op = d.take_any({"init", "inval", "arrive", "try_wait", "expect_tx"});
  d.take_any({"release", "acquire"}), d.take_any({"cta", "cluster"}), d.take("b64");
  Space space = d.take_space();
  size_t at = op == "arrive" || op == "try_wait";  // The address's place among the arguments.
  auto emit = [&](Handler run, Slot result, Slot operand) -> Step& {
    return d.emit_access(run, {result, operand}, d.argument(at), space);
  };
  if (op == "try_wait" || op == "expect_tx" || d.has("expect_tx")) d.require_hopper();
  if (op == "init") {
    emit(initialise, NO_SLOT, d.in(1, U32));
  } else if (op == "inval") {
    emit(invalidate, NO_SLOT, NO_SLOT);
  } else if (op == "expect_tx") {
    emit(expect_bytes, NO_SLOT, d.in(1, U32));
  } else if (op == "arrive") {
    bool expects = d.take("expect_tx");
    if (expects) emit(expect_bytes, NO_SLOT, d.in(2, U32));
    emit(arrive, d.out(0, U64), !expects && d.argument_count() > 2 ? d.in(2, U32) : d.constant(1));
  } else if (op == "try_wait") {
    d.take("parity");
    emit(await_phase, d.out(0, PREDICATE), d.in(2, U32)).flow = Flow::Await;
  } else {
    d.reject();
  }
}

}  // namespace

MemoryBarrier& memory_barrier_at(Warp& warp, const Step& step, int lane, Space space, u64 address) {
  auto found = warp.device.memory_barriers.find(key_of(warp, step, lane, space, address));
  require(found != warp.device.memory_barriers.end(), warp, step, lane, "the mbarrier is not initialised");
  require(!checks_races() || !warp.device.clock.is_concurrent(found->second.initialising_turn), warp, step, lane,
          "another warp initialised the mbarrier, with no barrier between");
  return found->second;
}

bool decode_barrier(Decoder& d) {
  if ((d.opcode == "bar" || d.opcode == "barrier") && !d.has("warp")) {
    decode_block_barrier(d);
  } else if (d.opcode == "mbarrier") {
    decode_memory_barrier(d);
  } else if (d.opcode == "griddepcontrol") {
    d.require_hopper();
    if (d.take("wait")) d.emit([](Warp& warp, const Step&, Mask mask) { warp.early &= ~mask; }, {});
    else if (!d.take("launch_dependents")) d.reject();
  } else {
    return false;
  }
  return true;
}
