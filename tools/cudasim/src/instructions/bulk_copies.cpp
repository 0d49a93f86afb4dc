// cp.async.bulk: the copies of the tensor memory accelerator. The bytes move at once, and the shadows forbid their use
// until the wait.
#include "instructions/barriers.h"
#include "instructions/decoder.h"
#include "machine/addresses.h"
#include "machine/tensor_map.h"

namespace {

constexpr u32 CHUNK = Shadow::CHUNK, SECTOR = 32, BOX_ALIGNMENT = 128;

// A step's slots. Its `detail` is the number of coordinates, and a plain copy has a size in their place.
enum { GLOBAL, SHARED, BARRIER, COORDINATES, SIZE = COORDINATES };

// One thread's copy, as rows that follow each other in shared memory.
class Transfer {
 public:
  Range shared;

  Transfer(Warp& warp, const Step& step, int lane, Use global_use)
      : warp(warp), step(step), lane(lane), global_use(global_use) {
    if (step.detail) describe_box();
    else describe_range();
    shared = locate(warp, step, lane, Space::Shared, warp.lanes<u64>(step.slots[SHARED])[lane], rows * row_bytes,
                    step.detail ? BOX_ALIGNMENT : CHUNK, global_use == Use::Read ? Use::Write : Use::Read);
  }

  void load() {
    if (const char* hazard = shared.region->shadow.start_copy(warp.device.clock, shared.offset, shared.bytes))
      Access::report_race(warp, step, lane, *shared.region, shared.offset, hazard);
    for_rows([&](u32 row, u32 skipped, const Range& global) {
      if (global.bytes < row_bytes)
        std::fill_n(reinterpret_cast<u16*>(buffer.data()), row_bytes / 2, map.fills_with_nan ? u16(POISON) : 0);
      if (global.bytes) {
        Shadow& shadow = global.region->shadow;
        if (const char* hazard = shadow.is_on() ? shadow.read(warp.device.clock, global.offset, global.bytes) : nullptr)
          Access::report_race(warp, step, lane, *global.region, global.offset, hazard);
        std::memcpy(&buffer[skipped], global.region->data + global.offset, global.bytes);
        warp.device.counters.load_sectors += sectors(global);
        warp.device.counters.missed_sectors += sectors(global);
      }
      for (u32 at = 0; at < row_bytes; at += CHUNK)
        std::memcpy(shared.region->data + place(row, at), &buffer[at], CHUNK);
    });
  }

  void store(PendingStore& pending) {
    pending.source.region = shared.region;
    for (u32 at = 0; at < shared.bytes; at += CHUNK) pending.source.offsets.push_back(shared.offset + at);
    pending.source.take(warp, step, lane);
    for_rows([&](u32 row, u32, const Range& global) {
      if (!global.bytes) return;
      for (u32 at = 0; at < row_bytes; at += CHUNK)
        std::memcpy(&buffer[at], shared.region->data + place(row, at), CHUNK);
      u8* target = global.region->data + global.offset;
      if (Shadow& shadow = global.region->shadow; shadow.is_on()) {
        bool changes = std::memcmp(target, buffer.data(), global.bytes);
        if (const char* hazard = shadow.write(warp.device.clock, global.offset, global.bytes, changes))
          Access::report_race(warp, step, lane, *global.region, global.offset, hazard);
        shadow.start_copy(warp.device.clock, global.offset, global.bytes);
        pending.targets.push_back(global);
      }
      std::memcpy(target, buffer.data(), global.bytes);
      warp.device.counters.store_sectors += sectors(global);
    });
  }

 private:
  Warp& warp;
  const Step& step;
  int lane;
  Use global_use;
  TensorMap map;
  s64 corner[TensorMap::MOST_AXES] = {};
  u32 rows = 1, row_bytes;
  std::vector<u8> buffer;  // One row.

  static u64 sectors(const Range& range) { return (range.offset % SECTOR + range.bytes + SECTOR - 1) / SECTOR; }

  void require(bool holds, const char* otherwise) const {
    if (!holds) warp.fault(step, lane, CUDA_ERROR_LAUNCH_FAILED, otherwise);
  }

  void describe_range() {
    row_bytes = warp.lanes<u32>(step.slots[SIZE])[lane];
    require(row_bytes && row_bytes % CHUNK == 0, "the size is no positive multiple of 16 bytes");
    map = {.address = warp.lanes<u64>(step.slots[GLOBAL])[lane], .sizes = {row_bytes}, .rank = 1, .element_bytes = 1,
           .swizzle_bytes = CHUNK};
  }

  void describe_box() {
    Range at = locate(warp, step, lane, Space::Generic, warp.lanes<u64>(step.slots[GLOBAL])[lane], 128, 64, Use::Read);
    if (at.region->allocation) note_global(warp, step, lane, at, Use::Read);
    std::memcpy(&map, at.region->data + at.offset, sizeof map);
    require(map.signature == TensorMap::SIGNATURE, "cuTensorMapEncodeTiled did not make this tensor map");
    require(map.rank == step.detail, "the tensor map has another rank");
    for (u32 axis = 0; axis < map.rank; axis++) {
      corner[axis] = warp.lanes<s32>(step.slots[COORDINATES + axis])[lane];
      require(global_use == Use::Read || corner[axis] >= 0, "the box of a store starts before the tensor");
      if (axis) rows *= map.box[axis];
    }
    row_bytes = map.box[0] * map.element_bytes;
    require(corner[0] * map.element_bytes % CHUNK == 0, "the box does not start at a multiple of 16 bytes");
    require(map.swizzle_bytes == CHUNK || row_bytes == map.swizzle_bytes,
            "rows that are shorter than the swizzle's span are not implemented");
  }

  u32 place(u32 row, u32 at) const {
    u64 base = shared.region->base;
    return swizzled(base + shared.offset + row * row_bytes + at, map.swizzle_bytes) - base;
  }

  // Gives each row's number, how many of its bytes lie before the tensor, and its part inside the tensor.
  template <class F>
  void for_rows(F body) {
    buffer.resize(row_bytes);
    s64 start = corner[0] * map.element_bytes, first = std::max<s64>(start, 0);
    s64 end = std::min<s64>(start + row_bytes, map.sizes[0] * map.element_bytes);
    for (u32 row = 0; row < rows; row++) {
      u64 address = map.address + first;
      bool is_inside = first < end;
      for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
        u64 index = corner[axis] + rest % map.box[axis];
        is_inside &= index < map.sizes[axis];
        address += index * map.strides[axis - 1];
      }
      Range global{};
      if (is_inside) {
        global = locate(warp, step, lane, Space::Global, address, end - first, CHUNK, global_use);
        note_global(warp, step, lane, global, global_use);
      }
      body(row, first - start, global);
    }
  }
};

void load(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) {
    u64 address = warp.lanes<u64>(step.slots[BARRIER])[lane];
    MemoryBarrier& barrier = memory_barrier_at(warp, step, lane, Space::Shared, address);
    Transfer transfer(warp, step, lane, Use::Read);
    transfer.load();
    barrier.landing.push_back(transfer.shared);
    barrier.bytes -= transfer.shared.bytes;
    barrier.settle();
  });
}

void store(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](u32 lane) {
    Transfer(warp, step, lane, Use::Write).store(warp.stores.emplace_back(&step, lane, warp.store_groups[lane]));
  });
}

void commit_stores(Warp& warp, const Step&, Mask mask) {
  for_lanes(mask, [&](int lane) { warp.store_groups[lane]++; });
}

// All but the newest `detail` groups have read their sources, and unless ONLY_READS, written their targets.
template <bool ONLY_READS>
void await_stores(Warp& warp, const Step& step, Mask mask) {
  const Clock& clock = warp.device.clock;
  auto is_due = [&](const PendingStore& store) {
    return mask >> store.lane & 1 && warp.store_groups[store.lane] - store.group > step.detail;
  };
  for (PendingStore& store : warp.stores) {
    if (!is_due(store)) continue;
    store.source.let_go(clock);
    store.is_reading = false;
    if (!ONLY_READS)
      for (const Range& range : store.targets) range.region->shadow.end_copy(clock.now, range.offset, range.bytes);
  }
  if (!ONLY_READS) std::erase_if(warp.stores, is_due);
}

// It changes nothing that a program can see, so it may come before griddepcontrol.wait.
void prefetch(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) {
    u32 size = warp.lanes<u32>(step.slots[1])[lane];
    if (size % CHUNK) warp.fault(step, lane, CUDA_ERROR_LAUNCH_FAILED, "the size is no multiple of 16 bytes");
    locate(warp, step, lane, Space::Global, warp.lanes<u64>(step.slots[0])[lane], size, CHUNK, Use::Read);
  });
}

u32 take_rank(Decoder& d) {
  if (!d.take("tensor")) return 0;
  d.take("tile");
  std::string rank = d.take_any({"1d", "2d", "3d", "4d", "5d"});
  return rank.empty() ? (d.reject(), 0) : rank[0] - '0';
}

void decode_transfer(Decoder& d, u32 rank) {
  bool loads = d.take("mbarrier::complete_tx::bytes");
  if (loads && d.has("shared::cta")) d.require_hopper(86);
  Space target = d.take_space(), source = d.take_space();
  if ((loads ? target : source) != Space::Shared || (loads ? source : target) != Space::Global) d.reject();
  if (!loads && !d.take("bulk_group")) d.reject();
  const Argument& global = d.argument(loads);
  if (global.items.size() != rank) d.reject("the coordinates do not match the rank");
  std::vector<Slot> slots{d.address(global), d.address(d.argument(!loads)),
                          loads ? d.address(d.argument(rank ? 2 : 3)) : NO_SLOT};
  for (const Argument& coordinate : global.items) slots.push_back(d.in(coordinate, U32));
  if (!rank) slots.push_back(d.in(2, U32));
  d.emit(loads ? load : store, slots).detail = rank;
}

}  // namespace

bool decode_bulk_copy(Decoder& d) {
  if (d.opcode != "cp" || !d.has("async") || !d.take("bulk")) return false;
  d.require_hopper(80);
  d.take("async"), d.take("L2::cache_hint");
  u32 rank = take_rank(d);
  if (d.take("commit_group")) {
    d.emit(commit_stores, {});
  } else if (d.take("wait_group")) {
    d.emit(d.take("read") ? await_stores<true> : await_stores<false>, {}).detail = d.argument(0).value;
  } else if (d.take("prefetch")) {
    if (!d.take("L2") || d.take_space() != Space::Global) d.reject();
    if (!rank) d.emit(prefetch, {d.address(d.argument(0)), d.in(1, U32)});
  } else {
    decode_transfer(d, rank);
  }
  return true;
}
