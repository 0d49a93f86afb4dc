// What cuTensorMapEncodeTiled writes, and a bulk tensor copy reads. Programs treat it as 128 opaque bytes.
#pragma once

#include "common.h"

struct TensorMap {
  static constexpr u32 MOST_AXES = 5, SIGNATURE = 0x70616d74;

  u64 address;
  u64 sizes[MOST_AXES];        // The innermost axis comes first.
  u64 strides[MOST_AXES - 1];  // In bytes, of all axes but that one.
  u16 box[MOST_AXES];
  u8 rank, element_bytes;
  u8 swizzle_bytes;  // 16 if there is no swizzle.
  bool fills_with_nan;
  u32 signature;
};

static_assert(sizeof(TensorMap) <= 128);

// Where a byte of shared memory goes: bits 7 to 9 of its address flip bits 4 to 6, as far as the span reaches.
inline u32 swizzled(u32 address, u32 swizzle_bytes) { return address ^ (address >> 3 & (swizzle_bytes - 16)); }
