#include "machine/addresses.h"

#include "log.h"

namespace {

bool holds(const Region& region, u64 address) { return address - region.base < region.size; }

// The region that the address was most likely meant for.
Region* nearest_region(Device& device, Space space, u64 address) {
  if (space != Space::Global) {
    auto& regions = space == Space::Shared ? device.shared : space == Space::Local ? device.local : device.parameters;
    u64 index = (address + Window::SPACING / 4) / Window::SPACING - 1;
    return index < regions.size() ? &regions[index] : nullptr;
  }
  for (Region& region : device.global)
    if (holds(region, address)) return &region;
  Held found = allocation_before(address >> 56 ? address + (1ull << 34) : address);
  if (!found || address - found->base + (1ull << 34) > found->size + (1ull << 35)) return nullptr;
  std::string name = join("a ", found->place_name(), " allocation");
  return &device.global.emplace_back(name, found->base, found->size, found->data, found);
}

// A request takes each 32-byte sector once, however many lanes want it.
void count_sectors(Device& device, const u64* addresses, Mask mask, u32 size, Use use) {
  u32 sectors[LANES];
  for (int lane = 0; lane < LANES; lane++) sectors[lane] = addresses[lane] / 32;
  while (mask) {
    int first = first_lane(mask);
    Mask others = mask & lanes_where([&](u32 lane) { return sectors[lane] != sectors[first]; });
    u32 unused = 32 - std::min<u32>(__builtin_popcount(std::exchange(mask, others) ^ others) * size, 32);
    if (use == Use::Write || use == Use::Update) {
      device.counters.store_sectors++;
      device.counters.unused_store_bytes += unused;
    } else {
      u64 tag = addresses[first] / 32 + (u64(device.clock.block_start) << 36);
      device.counters.load_sectors++;
      device.counters.unused_load_bytes += unused;
      device.counters.missed_sectors +=
          std::exchange(device.cached_sectors[sectors[first] * 0x9e3779b1 >> 20], tag) != tag;
    }
  }
}

[[noreturn]] void report_access(const Warp& warp, const Step& step, int lane, Result code, const Region* region,
                                u64 address, u32 size, Use use) {
  std::string what = join(code == CUDA_ERROR_MISALIGNED_ADDRESS ? "misaligned " : "out-of-bounds ",
                          use == Use::Read ? "read" : "write", " of ", size, " bytes at ");
  if (!region) warp.fault(step, lane, code, join(what, hex(address), ", near no live allocation or variable"));
  warp.fault(step, lane, code,
             join(what, "offset ", s64(address - region->base), " in ", region->name, " of ", region->size, " bytes"));
}

// Turns a generic address's space into the one that it points to. Returns where that starts among generic addresses.
u64 resolve(Space& space, u64 address) {
  if (space != Space::Generic) return 0;
  u64 window = address >> 56 << 56;
  space = window == SHARED_BASE  ? Space::Shared
          : window == LOCAL_BASE ? Space::Local
          : window == PARAM_BASE ? Space::Param
                                 : Space::Global;
  return space == Space::Global ? 0 : window;
}

void prepare_for_writes(Device& device, Region& region, Use use) {
  if (use == Use::Write && !region.shadow.is_on() && checks_races() && !device.kernel.has_fences)
    region.shadow.watch(region.size, false);
  if (device.overlap && !region.written) region.written = &device.overlap->written(*region.allocation);
}

void check_early(Warp& warp, const Step& step, int lane, const Range& range, Use use) {
  if (use != Use::Read)
    warp.fault(step, lane, CUDA_ERROR_LAUNCH_FAILED,
               "a dependent kernel writes global memory before its griddepcontrol.wait");
  if (Overlap* overlap = warp.device.overlap)
    overlap->read_early(*range.region->allocation, range.offset, range.bytes, warp.site(step, lane));
}

}  // namespace

Range locate(Warp& warp, const Step& step, int lane, Space space, u64 address, u32 size, u32 alignment, Use use) {
  address = space == Space::Shared ? u32(address) : address - resolve(space, address);
  Region* region = nearest_region(warp.device, space, address);
  if (!region || size > region->size || address - region->base > region->size - size)
    report_access(warp, step, lane, CUDA_ERROR_ILLEGAL_ADDRESS, region, address, size, use);
  if (address % alignment) report_access(warp, step, lane, CUDA_ERROR_MISALIGNED_ADDRESS, region, address, size, use);
  return {region, address - region->base, size};
}

void note_global(Warp& warp, const Step& step, int lane, const Range& range, Use use) {
  if (warp.early >> lane & 1) check_early(warp, step, lane, range, use);
  if (use == Use::Read) return;
  prepare_for_writes(warp.device, *range.region, use);
  if (range.region->written) range.region->written->add(range.offset, range.bytes);
}

void Hold::take(const Warp& warp, const Step& step, int lane) {
  if (!region->shadow.is_on()) offsets.clear();
  for (u32 offset : offsets)
    if (const char* hazard = region->shadow.hold(warp.device.clock, offset))
      Access::report_race(warp, step, lane, *region, offset, hazard);
}

void Hold::let_go(const Clock& clock) {
  for (u32 offset : offsets) region->shadow.let_go(clock, offset);
  offsets.clear();
}

Access::Access(Warp& warp, const Step& step, Slot address, u32 size, Mask mask, Use use, u32 alignment) {
  Device& device = warp.device;
  u64 addresses[LANES], kept = step.space == Space::Shared ? 0xffffffff : ~0ull,
                        odd = (alignment ? alignment : size) - 1;
  for (int lane = 0; lane < LANES; lane++) addresses[lane] = (warp.lanes<u64>(address)[lane] + step.offset) & kept;
  // One round for each region that the lanes touch: nearly always a single one.
  for (Mask left = mask, here; left; left &= ~here) {
    int first = first_lane(left);
    Space space = step.space;
    u64 window = resolve(space, addresses[first]);
    Region* region = nearest_region(device, space, addresses[first] - window);
    u64 base = region ? region->base + window : 0, limit = region && region->size >= size ? region->size - size + 1 : 0;
    here = left & lanes_where([&](u32 lane) { return (addresses[lane] - base < limit) & !(addresses[lane] & odd); });
    if (!(here >> first & 1)) {
      Result code = addresses[first] - base < limit ? CUDA_ERROR_MISALIGNED_ADDRESS : CUDA_ERROR_ILLEGAL_ADDRESS;
      report_access(warp, step, first, code, region, addresses[first] - window, size, use);
    }

    u64 stride = space == Space::Local ? device.kernel.local.bytes : 0;
    u8* data = region->data + (space == Space::Local ? warp.local_offset : 0);
    for (u64 lane = 0; lane < LANES; lane++) {
      if (left != mask && !(here >> lane & 1)) continue;
      regions[lane] = region;
      offsets[lane] = addresses[lane] - base;
      pointers[lane] = data + lane * stride + offsets[lane];
    }
    Shadow& shadow = region->shadow;
    if (space == Space::Global) {
      if (log_path) count_sectors(device, addresses, here, size, use);
      for_lanes(here & warp.early,
                [&](int lane) { check_early(warp, step, lane, {region, offsets[lane], size}, use); });
      if (use != Use::Read) prepare_for_writes(device, *region, use);
      if (use != Use::Read && region->written)
        for_lanes(here, [&](int lane) { region->written->add(offsets[lane], size); });
    }
    if (shadow.is_on() && !step.is_synchronised)
      watched |= use == Use::Read ? here & lanes_where([&](u32 lane) { return shadow.matters(offsets[lane]); }) : here;
  }
}

void Access::report_race(const Warp& warp, const Step& step, int lane, const Region& region, u64 offset,
                         const char* hazard) {
  warp.fault(step, lane, CUDA_ERROR_LAUNCH_FAILED,
             join("race at offset ", offset, " in ", region.name, ": the thread ", hazard));
}
