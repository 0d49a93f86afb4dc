// Moves, and conversions between types and between address spaces.
#include <limits>

#include "instructions/halves.h"

namespace {

void move(Decoder& d) {
  Type type = d.take_type();
  auto results = d.argument(0).parts(), operands = d.argument(1).parts();
  if (results.size() > 1 && operands.size() > 1) d.reject();
  Type part{Type::Bits, type.width() / u32(results.size() * operands.size())};
  if (part.bits == type.width()) return d.extend(d.out(0, type), type, d.in(1, type), type);
  with_bits(type, [&]<class T>(T) {
    Slot whole = results.size() > 1 ? d.in(1, type) : d.constant(0, type);
    for (u32 i = 0; i < results.size() * operands.size(); i++) {
      Slot shift = d.constant(i * part.bits), before = whole;
      if (results.size() > 1) {
        d.apply([](T a, u32 n) { return u32(a >> n); }, d.out(results[i], part), whole, shift);
      } else {
        whole = i + 1 == operands.size() ? d.out(0, type) : d.temporary(type);
        d.apply([](T a, u32 b, u32 n) { return a | T(b) << n; }, whole, before, d.in(operands[i], part), shift);
      }
    }
  });
}

void convert_address(Decoder& d) {
  bool is_to_space = d.take("to");
  Space space = d.take_space();
  if (d.take_type() != U64) d.reject();
  u64 base = space == Space::Shared  ? SHARED_BASE
             : space == Space::Local ? LOCAL_BASE
             : space == Space::Param ? PARAM_BASE
                                     : 0;
  d.apply([](u64 a, u64 b) { return a + b; }, d.out(0, U64), d.in(1, U64), d.constant(is_to_space ? -base : base, U64));
}

// `value` is a double. It is clamped to the range of `type`.
void saturate(Decoder& d, Type type, Slot value, u64 for_nan) {
  bool is_signed = type.kind == Type::Signed;
  u64 highest = ~0ull >> (64 - type.bits + is_signed), lowest = is_signed ? ~highest : 0;
  auto clamped = [](double a, u64 lowest, u64 highest, u64 for_nan) {
    return a != a                     ? for_nan
           : a >= double(highest)     ? highest
           : a <= double(s64(lowest)) ? lowest
           : a < 0                    ? s64(a)
                                      : u64(a);
  };
  Slot result = d.compute(clamped, value, d.constant(lowest, U64), d.constant(highest, U64), d.constant(for_nan, U64));
  d.extend(d.out(0, type), type, result, U64);
}

Slot round_to_whole(Decoder& d, Slot value, const std::string& mode) {
  if (mode == "rni") return d.compute([](double a) { return std::nearbyint(a); }, value);
  if (mode == "rzi") return d.compute([](double a) { return std::trunc(a); }, value);
  if (mode == "rmi") return d.compute([](double a) { return std::floor(a); }, value);
  if (mode == "rpi") return d.compute([](double a) { return std::ceil(a); }, value);
  return value;
}

// The operand as a float or a double. A narrower type is reached from there by a second rounding.
template <class T>
Slot operand_as(Decoder& d, size_t index, Type from, bool flushes, std::optional<int> rounding = {}) {
  Slot value = widened(d, d.argument(index), from), result = d.temporary(sizeof(T) == 8 ? F64 : F32);
  if (Slot normal = d.temporary(); flushes && from == F32) flush(d, normal, F32, std::exchange(value, normal));
  auto emit = [&]<class From>(From) { set_rounding(d.apply([](From a) { return T(a); }, result, value), rounding); };
  from.is_float() ? with_float(from, emit) : with_integer(from, emit);
  return result;
}

void convert(Decoder& d) {
  Type to = d.take_type(), from = d.take_type();
  std::string whole = d.take_any({"rni", "rzi", "rmi", "rpi"}), limit = d.take_any({"sat", "relu"});
  bool flushes = d.take("ftz");
  if (!to.is_float() && !from.is_float() && limit.empty()) return d.extend(d.out(0, to), to, d.in(1, from), from);
  if (!to.is_float()) {
    if (to.bits == 64 && from.bits == 64 && !from.is_float()) d.reject();
    u64 for_nan = from == F64 || to.bits == 64 ? 1ull << (to.bits - 1) : 0;
    return saturate(d, to, round_to_whole(d, operand_as<double>(d, 1, from, flushes), whole), for_nan);
  }
  auto rounding = to.kind == Type::Float ? d.take_rounding() : (d.take("rn"), std::nullopt);
  if (to == F64 && limit.empty())
    return d.extend(d.out(0, to), to, round_to_whole(d, operand_as<double>(d, 1, from, flushes, rounding), whole), to);
  if (to == F64 || from.count > 1) d.reject();

  Slot elements[2];  // The first operand goes into the upper half of a packed result.
  for (u32 element = 0; element < to.count; element++) {
    Slot& value = elements[element] = NO_SLOT;
    if (whole.empty()) value = operand_as<float>(d, to.count - element, from, flushes, rounding);
    else
      value = d.compute([](double a) { return float(a); },
                        round_to_whole(d, operand_as<double>(d, 1, from, flushes), whole));
    if (flushes && to == F32) flush(d, value, F32, value);
    clamp(d, value, limit);
    if (to.is_half()) set_rounding(narrow(d, value, to, value), rounding);
  }
  if (to.count == 2) return pack(d, d.out(0, to), elements[0], elements[1]);
  if (to.kind != Type::TFloat) return d.extend(d.out(0, to), to, elements[0], to);
  auto to_tf32 = [](u32 a, u32 ties_away) {
    return (a & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (a + 0xfff + ((a >> 13 | ties_away) & 1)) & ~0x1fffu;
  };
  d.apply(to_tf32, d.out(0, to), elements[0], d.constant(d.take("rna")));
}

}  // namespace

bool decode_conversion(Decoder& d) {
  if (d.opcode == "mov") move(d);
  else if (d.opcode == "cvta") convert_address(d);
  else if (d.opcode == "cvt") convert(d);
  else return false;
  return true;
}
