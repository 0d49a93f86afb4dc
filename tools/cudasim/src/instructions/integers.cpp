// Integer arithmetic and bit operations. Narrow types compute in 32 bits.
#include "instructions/decoder.h"

namespace {

template <class T>
using Bits = std::make_unsigned_t<T>;
template <class T>
constexpr u32 WIDTH = 8 * sizeof(T);

template <class T>
T low_bits(u32 count) {
  return count >= WIDTH<T> ? ~T() : (T(1) << count) - 1;
}

template <class T>
T shifted_right(T a, u32 count) {
  return count < WIDTH<T> ? a >> count : a < 0 ? T(-1) : T();
}

template <class T>
T field_of(T a, u32 start, u32 length) {
  Bits<T> mask = low_bits<Bits<T>>(length), field = shifted_right(a, start) & mask;
  bool is_negative = std::is_signed_v<T> && length && shifted_right(a, start + length - 1) & 1;
  return is_negative ? field | ~mask : field;
}

template <class T>
u32 highest_bit(T a) {
  return std::bit_width(Bits<T>(a < 0 ? ~a : a)) - 1;
}

u32 permuted(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int byte = 0; byte < 4; byte++, selector >>= 4) {
    u32 chosen = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (chosen >> 7) * 0xff : chosen) << 8 * byte;
  }
  return result;
}

// Operations whose operands all have the instruction's type, and for which signs matter.
template <class T>
Handler arithmetic(const std::string& op) {
  if (op == "min") return lanewise([](T a, T b) { return std::min(a, b); });
  if (op == "max") return lanewise([](T a, T b) { return std::max(a, b); });
  if (op == "abs") return lanewise([](T a) { return a < 0 ? -a : a; });
  if (op == "div") return lanewise([](T a, T b) { return !b ? T(-1) : b < 0 && b == T(-1) ? -a : a / b; });
  if (op == "rem") return lanewise([](T a, T b) { return !b ? T(-1) : b < 0 && b == T(-1) ? T() : a % b; });
  return nullptr;
}

template <class T>
Handler modular(const std::string& op) {
  if (op == "add") return lanewise([](T a, T b) { return a + b; });
  if (op == "sub") return lanewise([](T a, T b) { return a - b; });
  if (op == "neg") return lanewise([](T a) { return -a; });
  if (op == "and") return lanewise([](T a, T b) { return a & b; });
  if (op == "or") return lanewise([](T a, T b) { return a | b; });
  if (op == "xor") return lanewise([](T a, T b) { return a ^ b; });
  if (op == "not") return lanewise([](T a) { return ~a; });
  if (op == "brev")
    return lanewise([](T a) {
      T result = 0;
      for (u32 bit = 0; bit < WIDTH<T>; bit++) result = result << 1 | (a >> bit & 1);
      return result;
    });
  return nullptr;
}

// A sum or difference that may read and write the carry flag.
void add_with_carry(Decoder& d, Type type, Slot a, Slot b, bool subtracts) {
  Slot flag = special_slot(CARRY), carry = d.opcode.back() == 'c' ? flag : d.constant(0);
  with_bits(type, [&]<class T>(T) {
    Slot sum = subtracts ? d.compute([](T a, T b, u32 c) { return a - b - c; }, a, b, carry)
                         : d.compute([](T a, T b, u32 c) { return a + b + c; }, a, b, carry);
    if (d.take("cc")) d.apply([](T x, T y, u32 c) { return c ? x <= y : x < y; }, flag, subtracts ? a : sum, b, carry);
    d.extend(d.out(0, type), type, sum, type);
  });
}

void multiply(Decoder& d, Type type) {
  std::string part = d.take_any({"lo", "hi", "wide"});
  if (part.empty()) d.reject();
  Type whole = part == "wide" ? Type{type.kind, 2 * type.bits} : type;
  Slot a = d.in(1, type), b = d.in(2, type), product = d.opcode == "mul" ? d.out(0, whole) : d.temporary(whole);
  with_integer(type, [&]<class T>(T) {
    using Wide = std::conditional_t<WIDTH<T> == 32, std::conditional_t<std::is_signed_v<T>, s64, u64>, __int128>;
    if (part == "hi" && type.bits == 16) d.apply([](u32 a, u32 b) { return a * b >> 16; }, product, a, b);
    else if (part == "hi") d.apply([](T a, T b) { return T(Wide(a) * Wide(b) >> WIDTH<T>); }, product, a, b);
    else if (whole.bits == 64) d.apply([](T a, T b) { return u64(a) * u64(b); }, product, a, b);
    else d.apply([](u32 a, u32 b) { return a * b; }, product, a, b);
  });
  if (d.opcode == "mul") return;
  if (d.opcode == "madc" || d.has("cc")) return add_with_carry(d, whole, product, d.in(3, whole), false);
  with_bits(whole, [&]<class T>(T) { d.emit(modular<T>("add"), {d.out(0, whole), product, d.in(3, whole)}); });
}

// Operations that count or address bits. Counts and positions are u32, whatever the instruction's type.
template <class T>
bool decode_positional(Decoder& d, Type type) {
  using B = Bits<T>;
  const std::string& op = d.opcode;
  if (op == "shl") {
    d.apply([](B a, u32 n) { return n < WIDTH<B> ? a << n : 0; }, d.out(0, type), d.in(1, type), d.in(2, U32));
  } else if (op == "shr") {
    d.apply([](T a, u32 n) { return shifted_right(a, n); }, d.out(0, type), d.in(1, type), d.in(2, U32));
  } else if (op == "bfe") {
    d.apply([](T a, u8 start, u8 length) { return field_of(a, start, length); }, d.out(0, type), d.in(1, type),
            d.in(2, U32), d.in(3, U32));
  } else if (op == "bfi") {
    auto insert = [](B a, B b, u8 start, u8 length) {
      return start < WIDTH<B> ? b ^ ((b ^ a << start) & low_bits<B>(length) << start) : b;
    };
    d.apply(insert, d.out(0, type), d.in(1, type), d.in(2, type), d.in(3, U32), d.in(4, U32));
  } else if (op == "popc") {
    d.apply([](B a) { return std::popcount(a); }, d.out(0, U32), d.in(1, type));
  } else if (op == "clz") {
    d.apply([](B a) { return std::countl_zero(a); }, d.out(0, U32), d.in(1, type));
  } else if (op == "bfind") {
    d.apply([](T a, u32 flip) { return s32(highest_bit(a)) < 0 ? ~0u : highest_bit(a) ^ flip; }, d.out(0, U32),
            d.in(1, type), d.constant(d.take("shiftamt") ? WIDTH<T> - 1 : 0));
  } else {
    return false;
  }
  return true;
}

// Operations that exist only for 32 bits.
Handler on_words(Decoder& d, Type type) {
  const std::string& op = d.opcode;
  if (op == "prmt") return lanewise([](u32 a, u32 b, u32 selector) { return permuted(a, b, selector); });
  if (op == "lop3")
    return lanewise([](u32 a, u32 b, u32 c, u32 table) {
      u32 result = 0;
      for (int row = 0; row < 8; row++)
        result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
      return result;
    });
  if (op == "dp4a" && type.kind == Type::Signed && d.take_type() == type)
    return lanewise([](u32 a, u32 b, u32 sum) {
      for (int bit = 0; bit < 32; bit += 8) sum += s8(a >> bit) * s8(b >> bit);
      return sum;
    });
  if (op != "shf") return nullptr;
  bool is_left = d.take_any({"l", "r"}) == "l", wraps = d.take_any({"wrap", "clamp"}) == "wrap";
  if (is_left && wraps) return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) << n % 32 >> 32); });
  if (wraps) return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) >> n % 32); });
  if (is_left) return lanewise([](u32 a, u32 b, u32 n) { return n < 32 ? u32((u64(b) << 32 | a) << n >> 32) : a; });
  return lanewise([](u32 a, u32 b, u32 n) { return n < 32 ? u32((u64(b) << 32 | a) >> n) : b; });
}

}  // namespace

bool decode_integer(Decoder& d) {
  const std::string& op = d.opcode;
  Type type = d.take_type();
  if (op == "mul" || op == "mad" || op == "madc") return multiply(d, type), true;
  if (op == "addc" || op == "subc" || ((op == "add" || op == "sub") && d.has("cc")))
    return add_with_carry(d, type, d.in(1, type), d.in(2, type), op[0] == 's'), true;
  bool is_positional = false;
  Handler run = nullptr;
  with_integer(type, [&]<class T>(T) {
    is_positional = decode_positional<T>(d, type);
    run = arithmetic<T>(op) ? arithmetic<T>(op) : modular<Bits<T>>(op);
  });
  if (op == "not" && type == PREDICATE) run = lanewise([](bool a) { return !a; });
  if (!run && type.bits == 32) run = on_words(d, type);
  if (!run) return is_positional;
  std::vector<Slot> slots{d.out(0, type)};
  for (size_t index = 1; index < d.argument_count(); index++) slots.push_back(d.in(index, type));
  d.emit(run, slots);
  if (type.kind == Type::Signed && type.bits == 32 && (op == "min" || op == "max") && d.take("relu"))
    d.emit(arithmetic<s32>("max"), {slots[0], slots[0], d.constant(0)});
  return true;
}
