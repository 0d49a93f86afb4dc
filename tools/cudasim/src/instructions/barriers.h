// What bulk copies need of mbarriers.
#pragma once

#include "machine/warp.h"

// Fails unless an mbarrier has been initialised at the address, before the thread came.
MemoryBarrier& memory_barrier_at(Warp& warp, const Step& step, int lane, Space space, u64 address);
