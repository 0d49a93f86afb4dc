// Tensor cores: ldmatrix, and mma with the shapes m16n8kK.
//
// In each register of a fragment, lane 4g + t holds the t-th 32-bit word of row g (for B: of column g).
#include "machine/addresses.h"
#include "instructions/halves.h"

namespace {

void require_whole_warp(const Warp& warp, const Step& step, Mask mask) {
  if (mask != ALL_LANES) warp.fault(step, first_lane(mask), CUDA_ERROR_LAUNCH_FAILED, "not all 32 lanes take part");
}

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i. Each row is 8 elements of 16 bits.
template <bool TRANSPOSES>
void load_matrices(Warp& warp, const Step& step, Mask mask) {
  require_whole_warp(warp, step, mask);
  u32 count = step.detail;
  Access access(warp, step, step.slots[count], 16, ALL_LANES >> (32 - 8 * count), Use::Read);
  access.check_read(warp, step, 16);
  for (u32 matrix = 0; matrix < count; matrix++) {
    auto element = [&](int row, int column) -> u32 {
      if (TRANSPOSES) std::swap(row, column);
      return reinterpret_cast<const u16*>(access.pointers[8 * matrix + row])[column];
    };
    for (int lane = 0; lane < LANES; lane++) {
      int g = lane / 4, t = lane % 4;
      warp.lanes<u32>(step.slots[matrix])[lane] = element(g, 2 * t) | element(g, 2 * t + 1) << 16;
    }
  }
}

// How a 32-bit register of A or B holds its elements.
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

// Slots: 4 of D, 4 of C, then 2 of A and 1 of B for each of the `detail` parts along k.
template <class Format>
void multiply(Warp& warp, const Step& step, Mask mask) {
  using T = decltype(Format::element(0, 0));
  constexpr int DEPTH = 4 * Format::PER_WORD;
  require_whole_warp(warp, step, mask);
  T sums[16][8];
  auto sum_at = [&](int index, int lane) -> T& { return sums[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2]; };
  for (int index = 0; index < 4; index++)
    for (int lane = 0; lane < LANES; lane++) sum_at(index, lane) = warp.lanes<T>(step.slots[4 + index])[lane];
  for (u32 part = 0; part < step.detail; part++) {
    T a[16][DEPTH], b[DEPTH][8];
    const Slot* slots = &step.slots[8 + 3 * part];
    for (int lane = 0; lane < LANES; lane++)
      for (int index = 0; index < Format::PER_WORD; index++) {
        int g = lane / 4, k = lane % 4 * Format::PER_WORD + index;
        a[g][k] = Format::element(warp.lanes<u32>(slots[0])[lane], index);
        a[g + 8][k] = Format::element(warp.lanes<u32>(slots[1])[lane], index);
        b[k][g] = Format::element(warp.lanes<u32>(slots[2])[lane], index);
      }
    for (int row = 0; row < 16; row++)
      for (int k = 0; k < DEPTH; k++)
        for (int column = 0; column < 8; column++) sums[row][column] += a[row][k] * b[k][column];
  }
  for (int index = 0; index < 4; index++)
    for (int lane = 0; lane < LANES; lane++) warp.lanes<T>(step.slots[index])[lane] = sum_at(index, lane);
  u64 flops = 2 * 16 * 8 * DEPTH * step.detail;
  warp.device.counters.tensor_flops += flops;
  if (std::is_same_v<Format, Tf32>) warp.device.counters.tf32_flops += flops;
}

void await_whole_warp(Decoder& d, Step& step, u32 detail) {
  if (!d.take("sync") || !d.take("aligned")) d.reject();
  step.flow = Flow::Together;
  step.members = d.constant(ALL_LANES);
  step.detail = detail;
}

void decode_load(Decoder& d) {
  size_t count = d.take("x4") ? 4 : d.take("x2") ? 2 : (d.take("x1"), 1);
  std::vector<Slot> slots;
  for (const Argument& each : d.argument(0).parts()) slots.push_back(d.out(each, U32));
  if (!d.take("m8n8") || !d.take("b16") || slots.size() != count) d.reject();
  Handler run = d.take("trans") ? load_matrices<true> : load_matrices<false>;
  await_whole_warp(d, d.emit_access(run, slots, d.argument(1), d.take_space()), count);
}

void decode_product(Decoder& d) {
  Type sum = d.take_type(), factor = d.take_type();
  if (d.take_type() != factor || d.take_type() != sum || !d.take("row") || !d.take("col")) d.reject();
  auto results = d.argument(0).parts(), a = d.argument(1).parts(), b = d.argument(2).parts(), c = d.argument(3).parts();
  size_t parts = b.size(), words = sum.is_half() ? 2 : 4;
  bool fits = a.size() == 2 * parts && results.size() == words && c.size() == words;
  if (!fits || !d.take(join("m16n8k", parts * 128 / factor.bits))) d.reject();
  Handler run = factor.kind == Type::TFloat       ? multiply<Tf32>
                : factor.kind == Type::BFloat     ? multiply<Bf16>
                : factor == Type{Type::Float, 16} ? multiply<F16>
                : factor == Type{Type::Signed, 8} ? multiply<Int8>
                                                  : (d.reject(), nullptr);
  d.kernel.computes_floats = true;

  std::vector<Slot> slots;
  for (int i = 0; i < 4; i++) slots.push_back(sum.is_half() ? d.temporary() : d.out(results[i], sum));
  for (int i = 0; i < 4; i++) slots.push_back(sum.is_half() ? widened(d, c[i / 2], sum, i % 2) : d.in(c[i], sum));
  for (size_t part = 0; part < parts; part++)
    for (const Argument& each : {a[2 * part], a[2 * part + 1], b[part]}) slots.push_back(d.in(each, U32));
  await_whole_warp(d, d.emit(run, slots), parts);
  for (int i = 0; sum.is_half() && i < 4; i++) {
    narrow(d, slots[i], sum, slots[i]);
    if (i % 2) pack(d, d.out(results[i / 2], U32), slots[i - 1], slots[i]);
  }
}

}  // namespace

bool decode_matrix(Decoder& d) {
  if (d.opcode == "ldmatrix") decode_load(d);
  else if (d.opcode == "mma") decode_product(d);
  else return false;
  return true;
}
