// Asynchronous work that has been issued but not waited for, and the barriers that await some of it.
#pragma once

#include <deque>

#include "machine/clock.h"
#include "machine/kernel.h"

struct Region;

struct Range {
  Region* region;
  u64 offset;
  u32 bytes;
};

// Chunks of shared memory that an operation is reading.
struct Hold {
  Region* region = nullptr;
  std::vector<u32> offsets;

  // Fails if a chunk is not ready to be read.
  void take(const Warp& warp, const Step& step, int lane);
  void let_go(const Clock& clock);
};

// A cp.async.
struct PendingCopy {
  const Step* step;
  Region* region;
  u32 offset, bytes, lane, group;
  u8 data[16];
};

// A bulk copy to global memory.
struct PendingStore {
  const Step* step;
  u32 lane, group;
  bool is_reading = true;
  Hold source;
  std::vector<Range> targets;
};

// The B of a wgmma. The first warp of the group to come decodes it for all four.
struct SharedOperand {
  const Step* step;
  u64 descriptor;
  u32 issues = 0, waits = 0;
  Hold hold;
  std::vector<u32> decoded;
};

struct Warpgroup {
  static constexpr u32 WARPS = 4;

  std::deque<SharedOperand> operands;
  u64 retired = 0;                        // How many have left that queue.
  std::vector<std::vector<u32>> spares;  // Buffers for `decoded`, which are still in the CPU's cache.
};

// One warp's part in a wgmma.
struct PendingProduct {
  u32 group;
  SharedOperand* b;
  Hold a;
};

struct MemoryBarrier {
  u32 expected, missing, initialising_turn, agent;
  s64 bytes = 0;  // That are expected and have not come.
  u64 phase = 0;
  Clock::Knowledge arriving = {}, arrived = {};  // In this phase, and in the complete ones.
  std::vector<Range> landing, landed;            // Likewise, until somebody waits.

  void settle() {
    if (missing || bytes) return;
    phase++;
    missing = expected;
    arrived = arriving;
    landed.insert(landed.end(), landing.begin(), landing.end());
    landing.clear();
  }
};

struct NamedBarrier {
  u32 threads = 0, expected = 0;
  u32 sleepers = 0;  // One bit for each warp.
  Clock::Knowledge arriving = {};
};
