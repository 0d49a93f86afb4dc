// The arithmetic of tensor cores. mma and wgmma share it, so every tile gives the same bits, as on a GPU.
//
// A fragment is one register of a warp: lane 4g + t holds the t-th 32-bit word of row g (for B: of column g). A part is
// the 16 bytes along k that a fragment covers.
#pragma once

#include <limits>

#include "instructions/halves.h"

// A fragment of 16-bit elements.
struct Tile {
  u16 rows[8][8];

  Tile transposed() const {
    Tile result;
    for (int row = 0; row < 8; row++)
      for (int column = 0; column < 8; column++) result.rows[row][column] = rows[column][row];
    return result;
  }
};

// How a word of A or B holds its elements.
struct Tf32 {
  static constexpr int PER_WORD = 1;
  static float element(u32 word, int) { return from_tf32(word); }
};

struct F16 {
  static constexpr int PER_WORD = 2;
  static float element(u32 word, int index) { return from_f16(word >> 16 * index); }
};

struct Bf16 {
  static constexpr int PER_WORD = 2;
  static float element(u32 word, int index) { return from_bf16(word >> 16 * index); }
};

struct Int8 {
  static constexpr int PER_WORD = 4;
  static s32 element(u32 word, int index) { return s8(word >> 8 * index); }
};

struct E4m3 {
  static constexpr int PER_WORD = 4;
  static float element(u32 word, int index) {
    u32 byte = word >> 8 * index;
    if ((byte & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
    return from_f16((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256;
  }
};

// Calls `choose` with the format of a PTX type.
template <class F>
Handler with_format(Decoder& d, Type factor, F choose) {
  if (factor.kind == Type::TFloat) return choose(Tf32());
  if (factor == Type{Type::BFloat, 16}) return choose(Bf16());
  if (factor == Type{Type::Float, 16}) return choose(F16());
  if (factor == Type{Type::Signed, 8}) return choose(Int8());
  if (factor == E4M3) return choose(E4m3());
  d.reject();
}

// Products of 16 rows and 8 columns, laid out so that each step along k is a few vector operations on whole registers.
template <class Format>
struct Product {
  using T = decltype(Format::element(0, 0));
  static constexpr int PER_WORD = Format::PER_WORD, DEPTH = 4 * PER_WORD, MOST_PARTS = 2;
  static constexpr int B_PART = PER_WORD * LANES;  // The elements in a decoded part of B.

  typedef T Half __attribute__((vector_size(64), aligned(4)));  // Of a register.
  typedef s32 Order __attribute__((vector_size(64)));
  static constexpr Order LANE{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  // By k, then for rows g and g + 8, each lane's factor.
  alignas(64) Half a[MOST_PARTS * DEPTH][2][2];

  static void decode(const u32* fragment, int index, Half* halves) {
    T values[LANES];
    for (int lane = 0; lane < LANES; lane++) values[lane] = Format::element(fragment[lane], index);
    std::memcpy(halves, values, sizeof values);
  }

  void set_a(int part, int lower, const u32* fragment, bool is_negated = false) {
    for (int index = 0; index < PER_WORD; index++) {
      Half halves[2];
      decode(fragment, index, halves);
      for (int half = 0; half < 2; half++)
        for (int t = 0; t < 4; t++)
          a[part * DEPTH + t * PER_WORD + index][lower][half] =
              __builtin_shuffle(is_negated ? -halves[half] : halves[half], (LANE & ~3) + t);
    }
  }

  // For each element of a word, the even columns and then the odd ones, and within those by t.
  static void decode_b(const u32* fragment, T* part) {
    for (int index = 0; index < PER_WORD; index++) {
      Half halves[2];
      decode(fragment, index, halves);
      for (int odd = 0; odd < 2; odd++)
        reinterpret_cast<Half*>(part)[2 * index + odd] =
            __builtin_shuffle(halves[0], halves[1], (LANE & 3) * 8 + (LANE >> 2) + 4 * odd);
    }
  }

  // Adds the terms in the order of k. The four registers of sums may be the same in `from` and `to`.
  [[gnu::noinline, gnu::optimize("fp-contract=fast")]] void accumulate(const T* b, int parts, const T* const* from,
                                                                       T* const* to) const {
    Half sums[4][2];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) sums[i / 2][i % 2] = reinterpret_cast<const Half*>(from[i / 2])[i % 2];
    for (int part = 0; part < parts; part++, b += B_PART)
#pragma GCC unroll 16
      for (int k = 0; k < DEPTH; k++)
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; odd++) {
          Half columns = reinterpret_cast<const Half*>(b)[k % PER_WORD * 2 + odd];
          Half factors = __builtin_shuffle(columns, (LANE & 3) + k / PER_WORD * 4);
#pragma GCC unroll 4
          for (int i = 0; i < 4; i++) sums[i / 2 * 2 + odd][i % 2] += a[part * DEPTH + k][i / 2][i % 2] * factors;
        }
    // Which NaN the host passes on depends on the order of its operands.
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      Half sum = sums[i / 2][i % 2];
      reinterpret_cast<Half*>(to[i / 2])[i % 2] = sum == sum ? sum : Half{} + CANONICAL_NAN;
    }
  }

  static void count(Counters& counters, u32 columns, u32 parts) {
    u64 flops = 2 * 16 * columns * DEPTH * parts;
    counters.tensor_flops += flops;
    if (std::is_same_v<Format, Tf32>) counters.tf32_flops += flops;
  }

 private:
  static constexpr T CANONICAL_NAN = std::numeric_limits<T>::quiet_NaN();
};
