#include "machine/launch.h"

#include <numeric>

#include "log.h"
#include "machine/warp.h"

namespace {

constexpr u64 SMALL_LAUNCH = 200'000;  // Warp instructions. Sampling leaves a smaller launch whole.

std::string listed(Extent extent) { return join("[", extent[0], ", ", extent[1], ", ", extent[2], "]"); }

Extent coordinates(u64 index, Extent extent) {
  return {u32(index % extent[0]), u32(index / extent[0] % extent[1]), u32(index / extent[0] / extent[1])};
}

// The warps and the memory of one block, used again for each.
class Block {
 public:
  Device device;

  Block(const Launch& launch, Overlap* overlap)
      : device{*launch.kernel, overlap}, launch(launch), kernel(*launch.kernel), parameters(launch.parameters) {
    u64 count = (volume(launch.block) + LANES - 1) / LANES, dynamic_offset = (kernel.shared.bytes + 15) / 16 * 16;
    registers.resize(count * kernel.register_bytes / sizeof(Line));
    local.resize(count * LANES * kernel.local.bytes);
    shared.resize(dynamic_offset + launch.dynamic_shared_bytes);
    add_regions(device.parameters, kernel.parameters, parameters.data());
    add_regions(device.local, kernel.local, local.data());
    add_regions(device.shared, kernel.shared, shared.data());
    device.shared[0].data += dynamic_offset;
    device.shared[0].size = launch.dynamic_shared_bytes;
    if (checks_races())
      for (Region& region : device.shared) region.shadow.watch(region.size, true);
    poison(registers.data(), registers.size() * sizeof(Line));
    device.warpgroups.resize((count + Warpgroup::WARPS - 1) / Warpgroup::WARPS);
    device.wakings.resize(count);
    for (u64 number = 0; number < count; number++) add_warp(number);
  }

  void run(u64 index) {
    poison(shared.data(), shared.size());
    poison(local.data(), local.size());
    for (Region& region : device.shared) region.shadow.forget();
    u64 threads = volume(launch.block);
    for (Warp& warp : warps) {
      set_uniform(warp, CTAID, coordinates(index, launch.grid));
      warp.alive = threads >= LANES ? ALL_LANES : (1u << threads) - 1;
      threads -= std::popcount(warp.alive);
      std::fill_n(warp.positions, LANES, 0);
      warp.early = launch.is_dependent ? ALL_LANES : 0;
      warp.copies.clear();
      warp.stores.clear();
      warp.products.clear();
      warp.products_issued = 0;
      warp.awaited_product_group = warp.product_group++;
    }
    device.memory_barriers.clear();
    device.named_barriers.clear();
    for (Warpgroup& group : device.warpgroups) group.operands.clear(), group.retired = 0;
    device.clock.start_block();
    do run_phase();
    while (pass_barrier());
    check_nothing_is_left();
    for (Warp& warp : warps) {
      device.counters.longest_warp = std::max(device.counters.longest_warp, warp.instructions);
      device.counters.instructions += std::exchange(warp.instructions, 0);
    }
  }

 private:
  struct alignas(64) Line {
    u8 bytes[64];
  };

  const Launch& launch;
  const Kernel& kernel;
  std::vector<u8> parameters, local, shared;
  std::vector<Line> registers;
  std::vector<Warp> warps;

  static void add_regions(std::deque<Region>& regions, const Layout& layout, u8* data) {
    for (const Window& window : layout.windows)
      regions.push_back({window.name, window.address, window.bytes, data + window.offset});
  }

  static void set_uniform(Warp& warp, Special first, Extent values) {
    for (int axis = 0; axis < 3; axis++) std::fill_n(warp.lanes<u32>(special_slot(first + axis)), LANES, values[axis]);
  }

  void add_warp(u64 number) {
    u8* own_registers = registers[number * kernel.register_bytes / sizeof(Line)].bytes;
    Warp& warp = warps.emplace_back(Warp{device, u32(number), own_registers, number * LANES * kernel.local.bytes});
    if (!kernel.products.empty()) warp.producing_groups.resize(kernel.register_bytes / (LANES * sizeof(u32)));
    for (auto [key, slot] : kernel.constants) {
      if (key.second) std::fill_n(warp.lanes<u64>(slot), LANES, key.first);
      else std::fill_n(warp.lanes<u32>(slot), LANES, key.first);
    }
    set_uniform(warp, NTID, launch.block);
    set_uniform(warp, NCTAID, launch.grid);
    for (int lane = 0; lane < LANES; lane++) {
      Extent thread = coordinates(number * LANES + lane, launch.block);
      for (int axis = 0; axis < 3; axis++) warp.lanes<u32>(special_slot(TID + axis))[lane] = thread[axis];
      warp.lanes<u32>(special_slot(LANEID))[lane] = lane;
      warp.lanes<u32>(special_slot(WARPID))[lane] = number;
    }
  }

  // Warps take turns until none is held up by an mbarrier or a named barrier.
  void run_phase() {
    device.clock.start_phase();
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (Warp& warp : warps) device.clock.start_turn(warp.number), has_moved |= warp.run();
      if (std::ranges::none_of(warps, &Warp::held_up)) return;
    }
    const Warp& stuck = *std::ranges::find_if(warps, &Warp::held_up);
    int lane = first_lane(stuck.held_up);
    stuck.fault(kernel.steps[stuck.positions[lane]], lane, CUDA_ERROR_LAUNCH_FAILED,
                "deadlock: the arrivals or bytes that the barrier expects never come");
  }

  void check_nothing_is_left() const {
    for (const Warp& warp : warps) {
      for (const PendingStore& store : warp.stores)
        if (store.is_reading)
          warp.fault(*store.step, store.lane, CUDA_ERROR_LAUNCH_FAILED,
                     "the block ends, and gives up its shared memory, before the wait for this bulk store");
    }
    for (size_t group = 0; group < device.warpgroups.size(); group++)
      for (const SharedOperand& operand : device.warpgroups[group].operands)
        if (operand.issues != Warpgroup::WARPS)
          warps[group * Warpgroup::WARPS].fault(*operand.step, 0, CUDA_ERROR_LAUNCH_FAILED,
                                                "not all 4 warps of the warpgroup take part");
  }

  // All threads that have not exited are waiting now. Returns whether there are any.
  bool pass_barrier() {
    const Warp* first = nullptr;
    for (Warp& warp : warps) {
      if (!std::exchange(warp.waiting, 0)) continue;
      first = first ? first : &warp;
      int leader = first_lane(first->alive);
      Mask elsewhere =
          warp.alive & lanes_where([&](u32 lane) { return warp.barriers[lane] != first->barriers[leader]; });
      if (int lane = first_lane(elsewhere); elsewhere)
        warp.fault(kernel.steps[warp.positions[lane] - 1], lane, CUDA_ERROR_LAUNCH_FAILED,
                   join("deadlock: other threads wait at the barrier in line ",
                        kernel.steps[first->positions[leader] - 1].line));
    }
    return first;
  }
};

}  // namespace

Launch::Launch(std::shared_ptr<const Kernel> launched, Extent grid, Extent block, u64 shared_bytes, void** arguments)
    : kernel(std::move(launched)), grid(grid), block(block), dynamic_shared_bytes(shared_bytes) {
  auto require = [&](bool holds, const char* rule) {
    if (!holds)
      fail(CUDA_ERROR_INVALID_VALUE, rule, "; kernel ", kernel->name, ", grid ", listed(grid), ", block ",
           listed(block), ", ", shared_bytes, " bytes of dynamic shared memory");
  };
  for (int axis = 0; axis < 3; axis++) {
    require(grid[axis] && block[axis], "a launch dimension is 0");
    require(grid[axis] <= LARGEST_GRID[axis], "the grid is too large");
    require(block[axis] <= LARGEST_BLOCK[axis], "the block is too large");
  }
  require(volume(block) <= MOST_THREADS, "the block is too large");
  require(volume(block) <= volume(kernel->largest_block.value_or(block)), "the block exceeds .maxntid");
  require(block == kernel->required_block.value_or(block), "the block differs from .reqntid");
  require(shared_bytes <= kernel->dynamic_shared_limit.value_or(DEFAULT_SHARED_BYTES - kernel->shared.bytes),
          "the shared memory exceeds the kernel's limit");
  require(arguments || kernel->parameters.windows.empty(), "the arguments are missing");
  parameters.resize(kernel->parameters.bytes);
  for (const Window& window : kernel->parameters.windows)
    std::memcpy(&parameters[window.offset], *arguments++, window.bytes);
}

void Launch::run(Overlap* overlap) const {
  Block runner(*this, checks_races() ? overlap : nullptr);
  const Counters& counters = runner.device.counters;
  // Blocks run in a scattered order: CUDA promises none, and the first few are then a fair sample.
  u64 blocks = volume(grid), stride = blocks * 0.618, done = 0;
  while (std::gcd(stride, blocks) != 1) stride++;
  for (u64 index = blocks / 2; done < blocks; index = (index + stride) % blocks) {
    runner.run(index);
    if (++done == sampled_blocks && kernel->computes_floats && counters.instructions / done * blocks > SMALL_LAUNCH)
      break;
  }
  auto scaled = [&](const char* name, u64 count) { return field(name, u64(double(count) / done * blocks + 0.5)); };
  record("launch", text_field("kernel", kernel->name), field("grid", listed(grid)), field("block", listed(block)),
         field("shared_bytes", kernel->shared.bytes + dynamic_shared_bytes), field("blocks_run", done),
         scaled("warp_instructions", counters.instructions), field("longest_warp", counters.longest_warp),
         scaled("fp32_flops", counters.flops), scaled("tensor_flops", counters.tensor_flops),
         scaled("tf32_flops", counters.tf32_flops), scaled("load_sectors", counters.load_sectors),
         scaled("store_sectors", counters.store_sectors), scaled("missed_sectors", counters.missed_sectors),
         scaled("unused_load_bytes", counters.unused_load_bytes),
         scaled("unused_store_bytes", counters.unused_store_bytes));
}
