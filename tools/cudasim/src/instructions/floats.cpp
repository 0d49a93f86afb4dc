// Float arithmetic. The .approx forms are computed to full precision.
#include "instructions/halves.h"

namespace {

template <class T>
T least(T a, T b) {
  return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}

// The host passes on the first of two NaNs, and C++ may swap the operands in some lanes. A GPU's lanes all agree.
template <class T>
T canonical(T a) {
  return a != a ? T(NAN) : a;
}

template <class T>
Handler handler_for(const std::string& op, bool keeps_nan) {
  if (op == "add") return lanewise([](T a, T b) { return canonical(a + b); });
  if (op == "sub") return lanewise([](T a, T b) { return a - b; });
  if (op == "mul") return lanewise([](T a, T b) { return canonical(a * b); });
  if (op == "div") return lanewise([](T a, T b) { return a / b; });
  if (op == "fma" || op == "mad") return lanewise([](T a, T b, T c) { return canonical(std::fma(a, b, c)); });
  if (op == "min" && keeps_nan) return lanewise([](T a, T b) { return a != a || b != b ? T(NAN) : least(a, b); });
  if (op == "max" && keeps_nan) return lanewise([](T a, T b) { return a != a || b != b ? T(NAN) : -least(-a, -b); });
  if (op == "min") return lanewise([](T a, T b) { return least(a, b); });
  if (op == "max") return lanewise([](T a, T b) { return -least(-a, -b); });
  if (op == "copysign") return lanewise([](T a, T b) { return std::copysign(b, a); });
  if (op == "abs") return lanewise([](T a) { return std::fabs(a); });
  if (op == "neg") return lanewise([](T a) { return -a; });
  if (op == "rcp") return lanewise([](T a) { return 1 / a; });
  if (op == "sqrt") return lanewise([](T a) { return std::sqrt(a); });
  if (op == "rsqrt") return lanewise([](T a) { return 1 / std::sqrt(a); });
  if (op == "ex2") return lanewise([](T a) { return std::exp2(a); });
  if (op == "lg2") return lanewise([](T a) { return std::log2(a); });
  if (op == "sin") return lanewise([](T a) { return std::sin(a); });
  if (op == "cos") return lanewise([](T a) { return std::cos(a); });
  if (op == "tanh") return lanewise([](T a) { return std::tanh(a); });
  return nullptr;
}

}  // namespace

bool decode_float(Decoder& d) {
  if (!d.peek_type().is_float()) return false;
  Type type = d.take_type();
  auto rounding = d.take_rounding();
  bool keeps_nan = d.take("NaN"), flushes = d.take("ftz") && type != F64;
  bool is_approximate = d.take_any({"approx", "full"}) == "approx";
  std::string limit = type == F64 ? "" : d.take_any({"sat", "relu"});
  Handler run = type == F64 ? handler_for<double>(d.opcode, keeps_nan) : handler_for<float>(d.opcode, keeps_nan);
  if (!run) return false;
  // div.approx multiplies by the reciprocal, which underflows for a huge divisor.
  if (d.opcode == "div" && is_approximate)
    run = lanewise([](float a, float b) { return std::fabs(b) > 0x1p126f ? a * std::copysign(0.f, b) : a / b; });
  bool is_fused = d.opcode == "fma" || d.opcode == "mad";
  if (!is_fused && d.argument_count() > 3) d.reject();
  d.kernel.computes_floats = true;

  Slot result = d.out(0, type), elements[2];
  for (u32 element = 0; element < type.count; element++) {
    Slot value = elements[element] = type.is_half() ? d.temporary() : result;
    std::vector<Slot> slots{value};
    for (size_t index = 1; index < d.argument_count(); index++) {
      Slot operand = widened(d, d.argument(index), type, element);
      slots.push_back(flushes ? d.temporary() : operand);
      if (flushes) flush(d, slots.back(), type, operand);
    }
    Step& step = d.emit(run, slots);
    set_rounding(step, rounding);
    if (type != F64) step.flops = is_fused ? 2 : d.opcode == "add" || d.opcode == "sub" || d.opcode == "mul";
    if (flushes) flush(d, value, type, value);
    clamp(d, value, limit);
    if (type.is_half()) narrow(d, type.count == 1 ? result : value, type, value);
  }
  if (type.count == 2) pack(d, result, elements[0], elements[1]);
  return true;
}
