// Loads, stores, atomics and asynchronous copies.
#include "machine/addresses.h"
#include "instructions/halves.h"

namespace {

template <class T, int COUNT>
void load(Warp& warp, const Step& step, Mask mask) {
  Access access(warp, step, step.slots[COUNT], sizeof(T[COUNT]), mask, Use::Read);
  access.check_read(warp, step, sizeof(T[COUNT]));
  for (int element = 0; element < COUNT; element++) {
    auto* results = warp.lanes<T>(step.slots[element]);
    for_lanes(mask, [&](int lane) { results[lane] = reinterpret_cast<const T*>(access.pointers[lane])[element]; });
  }
}

template <class T, int COUNT>
void store(Warp& warp, const Step& step, Mask mask) {
  Access access(warp, step, step.slots[COUNT], sizeof(T[COUNT]), mask, Use::Write);
  for_lanes(mask, [&](int lane) {
    T values[COUNT];
    for (int element = 0; element < COUNT; element++) values[element] = warp.lanes<T>(step.slots[element])[lane];
    access.write(warp, step, lane, values, sizeof values);
  });
}

// Slots: the old value, two operands, the address.
template <class T, class F>
Handler atomic(F) {
  return [](Warp& warp, const Step& step, Mask mask) {
    Access access(warp, step, step.slots[3], sizeof(T), mask, Use::Update);
    for_lanes(mask, [&](int lane) {
      T &cell = *reinterpret_cast<T*>(access.pointers[lane]), old = cell;
      cell = F()(old, T(warp.lanes<T>(step.slots[1])[lane]), T(warp.lanes<T>(step.slots[2])[lane]));
      warp.lanes<T>(step.slots[0])[lane] = old;
    });
  };
}

template <class T>
Handler integer_atomic(const std::string& op) {
  if (op == "add") return atomic<T>([](T old, T a, T) { return old + a; });
  if (op == "min") return atomic<T>([](T old, T a, T) { return std::min(old, a); });
  if (op == "max") return atomic<T>([](T old, T a, T) { return std::max(old, a); });
  if (op == "and") return atomic<T>([](T old, T a, T) { return old & a; });
  if (op == "or") return atomic<T>([](T old, T a, T) { return old | a; });
  if (op == "xor") return atomic<T>([](T old, T a, T) { return old ^ a; });
  if (op == "inc") return atomic<T>([](T old, T a, T) { return old >= a ? 0 : old + 1; });
  if (op == "dec") return atomic<T>([](T old, T a, T) { return !old || old > a ? a : old - 1; });
  if (op == "exch") return atomic<T>([](T, T a, T) { return a; });
  if (op == "cas") return atomic<T>([](T old, T a, T b) { return old == a ? b : old; });
  return nullptr;
}

template <bool IS_BRAIN>
u32 half_sum(u32 a, u32 b) {
  return IS_BRAIN ? to_bf16(from_bf16(a) + from_bf16(b)) : to_f16(from_f16(a) + from_f16(b));
}

template <bool IS_BRAIN>
Handler half_atomic(Type type) {
  if (type.count == 1) return atomic<u16>([](u16 old, u16 a, u16) { return half_sum<IS_BRAIN>(old, a); });
  return atomic<u32>(
      [](u32 old, u32 a, u32) { return half_sum<IS_BRAIN>(old, a) | half_sum<IS_BRAIN>(old >> 16, a >> 16) << 16; });
}

// Slots: the bytes to read, the source, the target. The target holds poison until the wait.
void start_copy(Warp& warp, const Step& step, Mask mask) {
  const u32 size = step.detail, *counts = warp.lanes<u32>(step.slots[0]);
  Access target(warp, step, step.slots[2], size, mask, Use::Write);
  Step reading{.space = Space::Global, .line = step.line};
  for (Mask left = mask, alike; left; left &= ~alike) {
    u32 count = counts[first_lane(left)];
    alike = left & lanes_where([&](u32 lane) { return counts[lane] == count; });
    if (count > size)
      warp.fault(step, first_lane(left), CUDA_ERROR_LAUNCH_FAILED, "the source size exceeds the copy's");
    Access source(warp, reading, step.slots[1], count, count ? alike : 0, Use::Read, size);
    source.check_read(warp, step, count);
    for_lanes(alike, [&](u32 lane) {
      PendingCopy& copy = warp.copies.emplace_back(
          PendingCopy{&step, target.regions[lane], u32(target.offsets[lane]), size, lane, warp.copy_groups[lane], {}});
      if (count) std::memcpy(copy.data, source.pointers[lane], count);
      poison(target.pointers[lane], size);
      if (const char* hazard = copy.region->shadow.start_copy(warp.device.clock, copy.offset, size))
        Access::report_race(warp, step, lane, *copy.region, copy.offset, hazard);
    });
  }
}

void commit_copies(Warp& warp, const Step&, Mask mask) {
  for_lanes(mask, [&](int lane) { warp.copy_groups[lane]++; });
}

// All but the newest `detail` groups land.
void await_copies(Warp& warp, const Step& step, Mask mask) {
  std::erase_if(warp.copies, [&](const PendingCopy& copy) {
    if (!(mask >> copy.lane & 1) || warp.copy_groups[copy.lane] - copy.group <= step.detail) return false;
    std::memcpy(copy.region->data + copy.offset, copy.data, copy.bytes);
    copy.region->shadow.end_copy(warp.device.clock.now, copy.offset, copy.bytes);
    return true;
  });
}

// Takes the modifiers about caches and ordering. Returns whether they allow a race.
bool take_ordering(Decoder& d) {
  d.take_any({"weak", "ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.take_any({"cta", "gpu", "sys"});
  d.take("nc");
  d.take_prefixed("L1::");
  d.take_prefixed("L2::");
  std::string order = d.take_any({"volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  d.kernel.has_fences |= !order.empty() && order != "volatile" && order != "relaxed";
  return !order.empty();
}

template <class T>
Handler transfer(bool loads, size_t count) {
  if (count == 1) return loads ? load<T, 1> : store<T, 1>;
  if (count == 2) return loads ? load<T, 2> : store<T, 2>;
  return loads ? load<T, 4> : store<T, 4>;
}

void decode_transfer(Decoder& d) {
  bool loads = d.opcode != "st", is_synchronised = take_ordering(d);
  size_t count = d.take("v2") ? 2 : d.take("v4") ? 4 : 1;
  Type type = d.take_type();
  std::vector<Slot> slots;
  for (const Argument& each : d.argument(loads ? 0 : 1).parts())
    slots.push_back(loads ? d.out(each, type) : d.in(each, type));
  if (slots.size() != count || count * type.width() > 128) d.reject();
  Handler run = type.width() == 8    ? transfer<u8>(loads, count)
                : type.width() == 16 ? transfer<u16>(loads, count)
                : type.width() == 32 ? transfer<u32>(loads, count)
                                     : transfer<u64>(loads, count);
  d.emit_access(run, slots, d.argument(loads ? 1 : 0), d.take_space()).is_synchronised = is_synchronised;
}

void decode_atomic(Decoder& d) {
  take_ordering(d);
  d.take("noftz");
  std::string op = d.take_any({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"});
  Type type = d.take_type();
  Handler run = nullptr;
  if (!type.is_float() && type.bits == 16) run = integer_atomic<u16>(op);
  else if (!type.is_float()) with_integer(type, [&]<class T>(T) { run = integer_atomic<T>(op); });
  else if (op != "add") d.reject();
  else if (type.is_half()) run = type.kind == Type::BFloat ? half_atomic<true>(type) : half_atomic<false>(type);
  else with_float(type, [&]<class T>(T) { run = atomic<T>([](T old, T a, T) { return old + a; }); });
  if (!run) d.reject();
  size_t address = d.opcode == "atom";
  Slot old = address ? d.out(0, type) : d.temporary(type), operand = d.in(address + 1, type);
  Slot replacement = op == "cas" ? d.in(address + 2, type) : operand;
  d.emit_access(run, {old, operand, replacement}, d.argument(address), d.take_space());
}

void decode_copy(Decoder& d) {
  if (d.take("commit_group")) {
    d.emit(commit_copies, {});
  } else if (d.take("wait_group")) {
    d.emit(await_copies, {}).detail = d.argument(0).value;
  } else if (d.take("wait_all")) {
    d.emit(commit_copies, {});
    d.emit(await_copies, {});
  } else {
    bool is_partial = d.argument_count() - d.has("L2::cache_hint") > 3;
    take_ordering(d);
    u64 size = d.argument(2).value;
    if (d.take_space() != Space::Shared || d.take_space() != Space::Global || (size != 4 && size != 8 && size != 16))
      d.reject();
    Slot count = d.in(is_partial ? 3 : 2, U32);
    if (is_partial && d.is_predicate(d.argument(3)))
      count = d.compute([](u32 ignores, u32 size) { return ignores ? 0 : size; }, count, d.constant(size));
    d.emit_access(start_copy, {count, d.address(d.argument(1))}, d.argument(0), Space::Shared).detail = size;
  }
}

}  // namespace

bool decode_access(Decoder& d) {
  const std::string& op = d.opcode;
  if (op == "ld" || op == "ldu" || op == "st") {
    decode_transfer(d);
  } else if (op == "atom" || op == "red") {
    decode_atomic(d);
  } else if (op == "cp" && d.take("async")) {
    decode_copy(d);
  } else if (op == "fence" && (d.take("proxy") || d.take("mbarrier_init"))) {  // It orders no two threads.
    d.require_hopper(80);
    if (!d.take("async") && !(d.take("release") && d.take("cluster"))) d.reject();
    d.take_space();
  } else if (op == "prefetch") {
    d.take_space(), d.take_any({"L1", "L2", "tensormap"}), d.take_prefixed("L2::");
  } else if (op == "membar" || op == "fence") {  // Every access is visible at once.
    take_ordering(d), d.take("gl");
    d.kernel.has_fences = true;
  } else if (op == "createpolicy") {  // A hint for the cache, whose value is opaque.
    take_ordering(d), d.take("fractional");
    d.extend(d.out(0, d.take_type()), U64, d.constant(0), U32);
  } else {
    return false;
  }
  return true;
}
