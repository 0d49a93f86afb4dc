// Divergence. Each lane has a position of its own, and the lanes that are furthest behind run first.
#include "machine/warp.h"

#include <algorithm>
#include <cfenv>

namespace {

constexpr u32 NOWHERE = ~0u;

void assign(u32* values, Mask mask, u32 value) {
  for (u32 lane = 0; lane < LANES; lane++) values[lane] = mask >> lane & 1 ? value : values[lane];
}

u32 least(const u32* values, Mask mask) {
  u32 result = NOWHERE;
  for (u32 lane = 0; lane < LANES; lane++) result = std::min(result, values[lane] | ((mask >> lane & 1) - 1));
  return result;
}

Mask members_of(const Warp& warp, const Step& step, Mask mask) {
  const u32* named = warp.lanes<u32>(step.members);
  if (Mask strangers = mask & lanes_where([&](u32 lane) { return ~named[lane] >> lane & 1; }))
    warp.fault(step, first_lane(strangers), CUDA_ERROR_LAUNCH_FAILED, "the thread is not in its own member mask");
  Mask members = 0;
  for (u32 lane = 0; lane < LANES; lane++) members |= named[lane] & -(mask >> lane & 1);
  return members;
}

}  // namespace

bool Warp::run() {
  Mask stalled = 0;
  bool has_moved = false;
  held_up = 0;
  while (Mask ready = alive & ~waiting & ~held_up & ~stalled) {
    u32 position = least(positions, ready);
    Mask group = ready & lanes_where([&](u32 lane) { return positions[lane] == position; });
    stalled = advance(group, position, least(positions, ready & ~group)) ? 0 : stalled | group;
    has_moved |= !stalled;
  }
  if (int lane = first_lane(stalled); stalled && !held_up)
    fault(device.kernel.steps[positions[lane]], lane, CUDA_ERROR_LAUNCH_FAILED,
          "deadlock: other lanes of the member mask never arrive");
  return has_moved;
}

// Runs a group of lanes until it splits, stops, or reaches the next group at `limit`. Returns whether it moved.
bool Warp::advance(Mask group, u32 position, u32 limit) {
  const Step* steps = device.kernel.steps.data();
  bool has_moved = false;
  for (; position < limit; has_moved = true) {
    const Step& step = steps[position];
    Mask mask = group;
    if (step.guard) {
      const u32* guard = lanes<u32>(step.guard);
      mask &= lanes_where([&](u32 lane) { return guard[lane] & 1; }) ^ step.guard_flip;
    }
    if (step.flow == Flow::Together && members_of(*this, step, mask) & alive & ~group) break;
    if (step.flow == Flow::Await && mask) {
      step.run(*this, step, mask);
      if (std::exchange(is_held_up, false)) {
        held_up |= group;
        break;
      }
    }
    position++;
    instructions += step.instructions;
    device.counters.flops += step.flops * std::popcount(mask);
    if (!mask || step.flow == Flow::Await) continue;
    if (step.touches_sums) check_sums(step, mask);
    if (step.flow == Flow::Next || step.flow == Flow::Together) {
      step.run(*this, step, mask);
    } else if (step.flow == Flow::Rounded) {
      std::fesetround(step.detail);
      step.run(*this, step, mask);
      std::fesetround(FE_TONEAREST);
    } else if (step.flow == Flow::Branch && mask == (alive & ~waiting)) {
      position = step.detail;
    } else {
      assign(positions, group, position);
      if (step.flow == Flow::Branch) assign(positions, mask, step.detail);
      if (step.flow == Flow::Barrier) assign(barriers, mask, step.detail), waiting |= mask;
      if (step.flow == Flow::Exit) alive &= ~mask;
      return true;
    }
  }
  assign(positions, group, position);
  return has_moved;
}

// Compilers copy such a register before the wait and leave it to ptxas to merge the two, so a move passes the duty on.
void Warp::check_sums(const Step& step, Mask mask) {
  if (step.is_move) {
    producing_group(step.slots[0]) = step.slots[2] ? 0 : producing_group(step.slots[1]);
    return;
  }
  for (Slot slot : step.slots)
    if (producing_group(slot) > awaited_product_group)
      fault(step, first_lane(mask), CUDA_ERROR_LAUNCH_FAILED,
            "the thread uses a result of wgmma before the wait for it");
}

Site Warp::site(const Step& step, int lane) const {
  auto triple = [&](int first) {
    auto value = [&](int axis) { return lanes<u32>(special_slot(first + axis))[lane]; };
    return Extent{value(0), value(1), value(2)};
  };
  return {&device.kernel, step.line, triple(TID), triple(CTAID)};
}

void Warp::fault(const Step& step, int lane, Result code, const std::string& what) const {
  site(step, lane).fault(code, what);
}
