// The order that barriers give to the warps of a block.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "common.h"

// Time counts turns: a warp's run from one barrier or arrival to the next. A barrier of the whole block starts a phase.
// Within a phase, named barriers and mbarriers pass on what one warp knows to be over.
class Clock {
 public:
  // The warps come first. The others stand for the copies that mbarriers await.
  static constexpr u32 WARPS = 32, AGENTS = 64;
  static constexpr u32 IN_FLIGHT = (1 << 28) - 1;  // A turn that is never over.
  using Knowledge = std::array<u32, AGENTS>;       // The last turn of each agent that is over.

  u32 now = 0, phase_start = 0, block_start = 0;

  void start_block() { start_phase(), block_start = phase_start; }
  void start_phase() { phase_start += agents.size() + !phase_start, agents.clear(); }
  void start_turn(u32 number) { now = known[warp = number][number] = new_turn(number); }

  u32 new_turn(u32 agent) {
    agents.push_back(agent);
    return phase_start + agents.size() - 1;
  }

  void release(Knowledge& into) { merge(into, known[warp]), start_turn(warp); }
  void acquire(const Knowledge& from) { merge(known[warp], from); }

  // Whether that turn belongs to another block, or to another agent with no barrier since.
  bool is_concurrent(u32 turn) const {
    if (turn < phase_start) return turn < block_start;
    return turn != now && (turn == IN_FLIGHT || turn > known[warp][agents[turn - phase_start]]);
  }

  static void merge(Knowledge& into, const Knowledge& from) {
    for (u32 agent = 0; agent < AGENTS; agent++) into[agent] = std::max(into[agent], from[agent]);
  }

 private:
  u32 warp = 0;
  std::vector<u8> agents;  // Of this phase's turns.
  Knowledge known[WARPS] = {};
};
