// Comparisons and selection. A predicate's lanes hold 0 or 1.
#include "instructions/halves.h"

namespace {

template <class T>
void compare(Decoder& d, const std::string& test, Slot result, Slot a, Slot b) {
  if (test.starts_with("g") || test.starts_with("h")) std::swap(a, b);
  Handler run = nullptr;
  if (test == "eq") run = lanewise([](T a, T b) { return a == b; });
  if (test == "ne") run = lanewise([](T a, T b) { return bool((a < b) | (a > b)); });
  if (test == "lt" || test == "gt" || test == "lo" || test == "hi") run = lanewise([](T a, T b) { return a < b; });
  if (test == "le" || test == "ge" || test == "ls" || test == "hs") run = lanewise([](T a, T b) { return a <= b; });
  if constexpr (std::is_floating_point_v<T>) {
    if (test == "equ") run = lanewise([](T a, T b) { return !((a < b) | (a > b)); });
    if (test == "neu") run = lanewise([](T a, T b) { return a != b; });
    if (test == "ltu" || test == "gtu") run = lanewise([](T a, T b) { return !(a >= b); });
    if (test == "leu" || test == "geu") run = lanewise([](T a, T b) { return !(a > b); });
    if (test == "num") run = lanewise([](T a, T b) { return bool((a == a) & (b == b)); });
    if (test == "nan") run = lanewise([](T a, T b) { return bool((a != a) | (b != b)); });
  }
  if (!run) d.reject();
  d.emit(run, {result, a, b});
}

// Writes one predicate for each element of a packed type. Otherwise, a second predicate gets the opposite.
void set_predicates(Decoder& d, const std::vector<Slot>& results) {
  Type type = d.take_type();
  std::string test = d.take_any({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs",  //
                                 "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
  std::string logic = d.take_any({"and", "or", "xor"});
  bool flushes = d.take("ftz");
  if (results.size() < type.count) d.reject();
  Slot other = logic.empty() ? NO_SLOT : d.compute([](u32 a) { return a; }, d.in(3, PREDICATE));
  for (u32 index = 0; index < results.size(); index++) {
    Slot result = results[index], operands[2];
    for (int side = 0; side < 2; side++) {
      Slot value = widened(d, d.argument(1 + side), type, index);
      operands[side] = flushes ? d.temporary() : value;
      if (flushes) flush(d, operands[side], type, value);
    }
    auto emit = [&]<class T>(T) { compare<T>(d, test, result, operands[0], operands[1]); };
    type.is_float() ? with_float(type, emit) : with_integer(type, emit);
    if (index >= type.count) d.apply([](u32 a) { return a ^ 1; }, result, result);
    if (logic == "and") d.apply([](u32 a, u32 b) { return a & b; }, result, result, other);
    if (logic == "or") d.apply([](u32 a, u32 b) { return a | b; }, result, result, other);
    if (logic == "xor") d.apply([](u32 a, u32 b) { return a ^ b; }, result, result, other);
  }
}

void select(Decoder& d, Type type, Slot yes, Slot no, Slot condition) {
  with_bits(type, [&]<class T>(T) {
    d.apply([](T a, T b, u32 c) { return c ? a : b; }, d.out(0, type), yes, no, condition);
  });
}

void classify(Decoder& d) {
  Type type = d.take_type();
  std::string kind = d.take_any({"finite", "infinite", "number", "notanumber"});
  with_float(type, [&]<class T>(T) {
    Slot result = d.out(0, PREDICATE), value = d.in(1, type), size = d.compute([](T a) { return std::fabs(a); }, value);
    Slot infinity = d.in({.kind = Argument::Single, .value = 0x7f800000}, type);
    compare<T>(d,
               kind == "finite"     ? "lt"
               : kind == "infinite" ? "eq"
               : kind == "number"   ? "num"
                                    : "nan",
               result, size, infinity);
  });
}

}  // namespace

bool decode_comparison(Decoder& d) {
  if (d.opcode == "setp") {
    std::vector<Slot> results;
    for (const Argument& each : d.argument(0).parts()) results.push_back(d.out(each, PREDICATE));
    set_predicates(d, results);
  } else if (d.opcode == "set") {
    Type type = d.take_type();
    u32 truth = !type.is_float() ? ~0u : type == F32 ? 0x3f800000 : type.kind == Type::Float ? 0x3c00 : 0x3f80;
    Slot holds = d.temporary();
    set_predicates(d, {holds});
    select(d, type, d.constant(truth), d.constant(0), holds);
  } else if (d.opcode == "selp") {
    Type type = d.take_type();
    select(d, type, d.in(1, type), d.in(2, type), d.in(3, PREDICATE));
  } else if (d.opcode == "testp") {
    classify(d);
  } else {
    return false;
  }
  return true;
}
