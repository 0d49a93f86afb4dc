// One launch of a kernel.
#pragma once

#include "machine/overlap.h"

constexpr u64 MOST_THREADS = 1024, DEFAULT_SHARED_BYTES = 48 << 10;
constexpr Extent LARGEST_BLOCK{1024, 1024, 64}, LARGEST_GRID{0x7fffffff, 65535, 65535};

struct Launch {
  std::shared_ptr<const Kernel> kernel;
  Extent grid, block;
  u64 dynamic_shared_bytes;
  std::vector<u8> parameters;
  bool is_dependent = false;  // It may start before the kernels ahead of it have ended.

  // Checks the limits and copies the arguments.
  Launch(std::shared_ptr<const Kernel> kernel, Extent grid, Extent block, u64 shared_bytes, void** arguments);
  // Adds its accesses to `overlap`, if there is one.
  void run(Overlap* overlap) const;
};
