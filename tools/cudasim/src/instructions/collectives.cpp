// Shuffles, votes and reductions across a warp.
#include "instructions/decoder.h"

namespace {

enum Shuffle : u32 { UP, DOWN, BUTTERFLY, INDEX };

// Slots: the value, whether its lane was in range; the operand, the distance or lane, the bounds.
void shuffle(Warp& warp, const Step& step, Mask mask) {
  const u32 *values = warp.lanes<u32>(step.slots[2]), *members = warp.lanes<u32>(step.members);
  u32 results[LANES], in_range[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    int amount = warp.lanes<u32>(step.slots[3])[lane] & 31, bounds = warp.lanes<u32>(step.slots[4])[lane];
    int segment = bounds >> 8 & 31, edge = (lane & segment) | (bounds & 31 & ~segment);
    int source = step.detail == UP          ? lane - amount
                 : step.detail == DOWN      ? lane + amount
                 : step.detail == BUTTERFLY ? lane ^ amount
                                            : (lane & segment) | (amount & ~segment);
    in_range[lane] = step.detail == UP ? source >= edge : source <= edge;
    if (!in_range[lane]) source = lane;
    results[lane] = (mask & members[lane]) >> source & 1 ? values[source] : u32(POISON);
  }
  warp.write(step.slots[0], results, mask);
  warp.write(step.slots[1], in_range, mask);
}

// Each lane gets the values of its members, combined.
template <class T, class F>
Handler reduction(F) {
  return [](Warp& warp, const Step& step, Mask mask) {
    const T* values = warp.lanes<T>(step.slots[1]);
    T results[LANES] = {};
    for_lanes(mask, [&](int lane) {
      results[lane] = values[lane];
      Mask others = mask & warp.lanes<u32>(step.members)[lane] & ~(1u << lane);
      for_lanes(others, [&](int other) { results[lane] = F()(results[lane], values[other]); });
    });
    warp.write(step.slots[0], results, mask);
  };
}

template <class T>
Handler reduction_named(const std::string& op) {
  if (op == "add") return reduction<T>([](T a, T b) { return a + b; });
  if (op == "min") return reduction<T>([](T a, T b) { return std::min(a, b); });
  if (op == "max") return reduction<T>([](T a, T b) { return std::max(a, b); });
  if (op == "xor") return reduction<T>([](T a, T b) { return a ^ b; });
  if (op == "and" || op == "all") return reduction<T>([](T a, T b) { return a & b; });
  if (op == "or" || op == "any" || op == "ballot") return reduction<T>([](T a, T b) { return a | b; });
  return nullptr;
}

void active_lanes(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) { warp.lanes<u32>(step.slots[0])[lane] = mask; });
}

// Slots: the leader's lane, and whether this lane is it.
void elect(Warp& warp, const Step& step, Mask mask) {
  for_lanes(mask, [&](int lane) {
    int leader = first_lane(mask & warp.lanes<u32>(step.members)[lane]);
    warp.lanes<u32>(step.slots[0])[lane] = leader;
    warp.lanes<u32>(step.slots[1])[lane] = lane == leader;
  });
}

// The member mask is always the last argument.
Step& emit_together(Decoder& d, Handler run, const std::vector<Slot>& slots) {
  if (!run || !d.take("sync")) d.reject();
  Slot members = d.in(d.argument_count() - 1, U32);
  Step& step = d.emit(run, slots);
  step.flow = Flow::Together;
  step.members = members;
  return step;
}

}  // namespace

bool decode_collective(Decoder& d) {
  if (d.opcode == "shfl") {
    d.take_type();
    Shuffle mode = d.take("up") ? UP : d.take("down") ? DOWN : d.take("bfly") ? BUTTERFLY : (d.take("idx"), INDEX);
    auto results = d.argument(0).parts();
    Slot in_range = results.size() > 1 ? d.out(results[1], PREDICATE) : d.temporary();
    emit_together(d, shuffle, {d.out(results[0], U32), in_range, d.in(1, U32), d.in(2, U32), d.in(3, U32)}).detail =
        mode;
  } else if (d.opcode == "redux" || d.opcode == "vote") {
    std::string op = d.take_any({"add", "min", "max", "and", "or", "xor", "all", "any", "ballot"});
    Type type = d.take_type();
    Slot operand = d.in(1, d.opcode == "vote" ? PREDICATE : type);
    if (type.is_float()) d.reject();
    if (op == "ballot") operand = d.compute([](u32 a, u32 lane) { return a << lane; }, operand, special_slot(LANEID));
    emit_together(d, type.kind == Type::Signed ? reduction_named<s32>(op) : reduction_named<u32>(op),
                  {d.out(0, type), operand});
  } else if (d.opcode == "elect") {
    d.require_hopper(80);
    auto results = d.argument(0).parts();
    if (results.size() != 2) d.reject();
    emit_together(d, elect, {d.out(results[0], U32), d.out(results[1], PREDICATE)});
  } else if (d.opcode == "activemask") {
    d.emit(active_lanes, {d.out(0, d.take_type())});
  } else if (d.opcode == "bar" && d.take("warp")) {
    emit_together(d, [](Warp&, const Step&, Mask) {}, {});
  } else {
    return false;
  }
  return true;
}
