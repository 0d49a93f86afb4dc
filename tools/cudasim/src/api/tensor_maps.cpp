// The entry point that describes a tensor for bulk copies.
#include <cstring>

#include "api/api.h"
#include "arch.h"
#include "machine/tensor_map.h"

namespace {

// By the numbers of CUtensorMapDataType. The integers come first, and the last two round to tf32.
constexpr u8 ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
constexpr u32 FIRST_FLOAT = 6, FIRST_TF32 = 11;

void require(bool holds, const char* rule) {
  if (!holds) fail(CUDA_ERROR_INVALID_VALUE, rule);
}

}  // namespace

API cuTensorMapEncodeTiled(void* result, u32 type, u32 rank, u64 address, const u64* sizes, const u64* strides,
                           const u32* box, const u32* steps, u32 interleave, u32 swizzle, u32 promotion, u32 fill) {
  return guarded(Needs::Context, [&] {
    if (arch().number < 90) fail(CUDA_ERROR_NOT_SUPPORTED, "a tensor map needs sm_90");
    require(result && sizes && box && steps && (strides || rank == 1), "an argument is missing");
    // The documentation asks for 64, which cuda-bindings does not keep to. A kernel's copy must have that.
    require(u64(result) % 8 == 0, "the tensor map is misaligned");
    require(type < std::size(ELEMENT_BYTES), "sm_90 has no such element type");
    require(rank >= 1 && rank <= TensorMap::MOST_AXES, "the rank is not 1 to 5");
    require(address && address % 16 == 0, "the address is null, or not aligned to 16 bytes");
    require(interleave <= 2 && swizzle <= 3 && promotion <= 3 && fill <= 1, "sm_90 has no such mode");
    require(!fill || type >= FIRST_FLOAT, "only floats can be filled with NaN");
    TensorMap map{.address = address, .rank = u8(rank), .element_bytes = ELEMENT_BYTES[type],
                  .swizzle_bytes = u8(16 << swizzle), .fills_with_nan = bool(fill), .signature = TensorMap::SIGNATURE};
    bool has_steps = false;
    for (u32 axis = 0; axis < rank; axis++) {
      require(sizes[axis] && sizes[axis] <= 1ull << 32, "a size is not 1 to 2^32");
      require(box[axis] && box[axis] <= 256, "a side of the box is not 1 to 256");
      require(steps[axis] && steps[axis] <= 8, "an element stride is not 1 to 8");
      map.sizes[axis] = sizes[axis];
      map.box[axis] = box[axis];
      if (!axis) continue;
      require(strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40,
              "a stride is no multiple of 16 bytes, or not below 2^40");
      map.strides[axis - 1] = strides[axis - 1];
      has_steps |= steps[axis] > 1;
    }
    if (interleave || has_steps || type >= FIRST_TF32)
      fail(CUDA_ERROR_NOT_SUPPORTED, "interleaving, element strides and the tf32 types are not implemented");
    u32 row_bytes = box[0] * map.element_bytes;
    require(row_bytes % 16 == 0, "a row of the box is no multiple of 16 bytes");
    require(!swizzle || row_bytes <= map.swizzle_bytes, "a row of the box is longer than the swizzle's span");
    std::memset(result, 0, 128);
    std::memcpy(result, &map, sizeof map);
  });
}
