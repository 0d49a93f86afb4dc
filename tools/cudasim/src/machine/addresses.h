// From a warp's addresses to checked bytes.
#pragma once

#include "machine/warp.h"

enum class Use { Read, Write, Update };

// Where each lane's access lies. Making one checks bounds and alignment, and counts sectors.
struct Access {
  Region* regions[LANES];
  u64 offsets[LANES];
  u8* pointers[LANES];
  Mask watched = 0;  // Lanes that need a check for races.

  Access(Warp& warp, const Step& step, Slot address, u32 size, Mask mask, Use use, u32 alignment = 0);

  void check_read(Warp& warp, const Step& step, u32 size) const {
    for_lanes(watched, [&](int lane) {
      if (const char* hazard = regions[lane]->shadow.read(warp.device.clock, offsets[lane], size))
        report_race(warp, step, lane, *regions[lane], offsets[lane], hazard);
    });
  }

  void write(Warp& warp, const Step& step, int lane, const void* data, u32 size) const {
    if (watched >> lane & 1) {
      bool changes = std::memcmp(pointers[lane], data, size);
      if (const char* hazard = regions[lane]->shadow.write(warp.device.clock, offsets[lane], size, changes))
        report_race(warp, step, lane, *regions[lane], offsets[lane], hazard);
    }
    std::memcpy(pointers[lane], data, size);
  }

  [[noreturn]] static void report_race(const Warp&, const Step&, int lane, const Region&, u64 offset,
                                       const char* hazard);
};

// Where one thread's range of any length lies. It checks bounds and alignment only.
Range locate(Warp& warp, const Step& step, int lane, Space space, u64 address, u32 size, u32 alignment, Use use);
// What an access to global memory needs beyond that: the rules of a dependent launch, and a shadow for what is written.
void note_global(Warp& warp, const Step& step, int lane, const Range& range, Use use);
