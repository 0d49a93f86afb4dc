// The 16-bit floats, and tf32. Arithmetic on them goes through float32.
#pragma once

#include <cmath>

#include "instructions/decoder.h"

inline float from_bf16(u32 bits) { return std::bit_cast<float>(bits << 16); }
inline float from_tf32(u32 bits) { return std::bit_cast<float>(bits & ~0x1fffu); }

inline float from_f16(u32 bits) {
  u32 magnitude = (bits & 0x7fff) << 13;
  u32 finite = std::bit_cast<u32>(std::bit_cast<float>(magnitude) * 0x1p112f);
  return std::bit_cast<float>((bits & 0x8000) << 16 | (magnitude >= 0x7c00u << 13 ? magnitude | 0x7f800000 : finite));
}

template <class T>
u32 to_f16(T value) {
  return value != value ? 0x7fff : std::bit_cast<u16>(_Float16(value));
}

inline u32 to_bf16(float value) {
  u32 bits = std::bit_cast<u32>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// One element of an operand as float32. Other float types pass through.
inline Slot widened(Decoder& d, const Argument& argument, Type type, u32 element = 0) {
  Slot slot = d.in(argument, type);
  if (!type.is_half()) return slot;
  if (element) slot = d.compute([](u32 a) { return a >> 16; }, slot);
  if (type.kind == Type::BFloat) return d.compute([](u32 a) { return from_bf16(a); }, slot);
  return d.compute([](u32 a) { return from_f16(a); }, slot);
}

inline Step& narrow(Decoder& d, Slot to, Type type, Slot from) {
  if (type.kind == Type::BFloat) return d.apply([](float a) { return to_bf16(a); }, to, from);
  return d.apply([](float a) { return to_f16(a); }, to, from);
}

inline void pack(Decoder& d, Slot to, Slot low, Slot high) {
  d.apply([](u32 a, u32 b) { return (a & 0xffff) | b << 16; }, to, low, high);
}

// For .ftz: a value too small to be normal in `type` becomes a zero.
inline void flush(Decoder& d, Slot to, Type type, Slot from) {
  float least = type.kind == Type::Float && type.bits == 16 ? 0x1p-14f : 0x1p-126f;
  d.apply([](float a, float least) { return std::fabs(a) < least ? std::copysign(0.f, a) : a; }, to, from,
          d.constant(std::bit_cast<u32>(least)));
}

// For .sat and .relu.
inline void clamp(Decoder& d, Slot slot, const std::string& how) {
  if (how == "sat") d.apply([](float a) { return a > 0 ? (a < 1 ? a : 1) : 0; }, slot, slot);
  if (how == "relu") d.apply([](float a) { return a <= 0 ? 0 : a; }, slot, slot);
}

inline void set_rounding(Step& step, std::optional<int> mode) {
  if (mode) step.flow = Flow::Rounded, step.detail = *mode;
}
