// Tensor cores within a warp: ldmatrix, stmatrix, and mma with the shapes m16n8kK.
#include "instructions/products.h"
#include "machine/addresses.h"

namespace {

// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i. Each row is 8 elements of 16 bits.
template <bool TRANSPOSES>
void load_matrices(Warp& warp, const Step& step, Mask mask) {
  warp.require_whole(step, mask);
  u32 count = step.detail;
  Access access(warp, step, step.slots[count], 16, ALL_LANES >> (32 - 8 * count), Use::Read);
  access.check_read(warp, step, 16);
  for (u32 matrix = 0; matrix < count; matrix++) {
    Tile tile;
    for (int row = 0; row < 8; row++) std::memcpy(tile.rows[row], access.pointers[8 * matrix + row], 16);
    if (TRANSPOSES) tile = tile.transposed();
    std::memcpy(warp.lanes<u32>(step.slots[matrix]), &tile, sizeof tile);
  }
}

template <bool TRANSPOSES>
void store_matrices(Warp& warp, const Step& step, Mask mask) {
  warp.require_whole(step, mask);
  u32 count = step.detail;
  Access access(warp, step, step.slots[count], 16, ALL_LANES >> (32 - 8 * count), Use::Write);
  for (u32 matrix = 0; matrix < count; matrix++) {
    Tile tile;
    std::memcpy(&tile, warp.lanes<u32>(step.slots[matrix]), sizeof tile);
    if (TRANSPOSES) tile = tile.transposed();
    for (int row = 0; row < 8; row++) access.write(warp, step, 8 * matrix + row, tile.rows[row], 16);
  }
}

// Slots: 4 of D, 4 of C, then 2 of A and 1 of B for each of the `detail` parts along k.
template <class Format>
void multiply(Warp& warp, const Step& step, Mask mask) {
  using P = Product<Format>;
  using T = P::T;
  warp.require_whole(step, mask);
  P product;
  T b[P::MOST_PARTS * P::B_PART], *sums[8];
  for (u32 part = 0; part < step.detail; part++) {
    const Slot* slots = &step.slots[8 + 3 * part];
    for (int lower = 0; lower < 2; lower++) product.set_a(part, lower, warp.lanes<u32>(slots[lower]));
    P::decode_b(warp.lanes<u32>(slots[2]), b + part * P::B_PART);
  }
  for (int index = 0; index < 8; index++) sums[index] = warp.lanes<T>(step.slots[index]);
  product.accumulate(b, step.detail, sums + 4, sums);
  P::count(warp.device.counters, 8, step.detail);
}

void await_whole_warp(Decoder& d, Step& step, u32 detail) {
  if (!d.take("sync") || !d.take("aligned")) d.reject();
  step.flow = Flow::Together;
  step.members = d.constant(ALL_LANES);
  step.detail = detail;
}

void decode_transfer(Decoder& d) {
  bool loads = d.opcode == "ldmatrix", transposes = d.take("trans");
  if (!loads) d.require_hopper();
  size_t count = d.take("x4") ? 4 : d.take("x2") ? 2 : (d.take("x1"), 1);
  std::vector<Slot> slots;
  for (const Argument& each : d.argument(!loads).parts()) slots.push_back(loads ? d.out(each, U32) : d.in(each, U32));
  if (!d.take("m8n8") || !d.take("b16") || slots.size() != count) d.reject();
  Handler run = loads ? (transposes ? load_matrices<true> : load_matrices<false>)
                      : (transposes ? store_matrices<true> : store_matrices<false>);
  await_whole_warp(d, d.emit_access(run, slots, d.argument(loads), d.take_space()), count);
}

void decode_product(Decoder& d) {
  Type sum = d.take_type(), factor = d.take_type();
  if (factor == E4M3) d.reject("only wgmma multiplies float8; mma would give other bits on a GPU");
  if (d.take_type() != factor || d.take_type() != sum || !d.take("row") || !d.take("col")) d.reject();
  auto results = d.argument(0).parts(), a = d.argument(1).parts(), b = d.argument(2).parts(), c = d.argument(3).parts();
  size_t parts = b.size(), words = sum.is_half() ? 2 : 4;
  bool fits = a.size() == 2 * parts && results.size() == words && c.size() == words;
  if (!fits || !d.take(join("m16n8k", parts * 128 / factor.bits))) d.reject();
  Handler run = with_format(d, factor, []<class Format>(Format) { return multiply<Format>; });
  d.kernel.computes_floats = true;

  bool saturates = !sum.is_float() && d.take("satfinite");  // Then C is added afterwards.
  std::vector<Slot> slots;
  for (int i = 0; i < 4; i++) slots.push_back(sum.is_half() || saturates ? d.temporary() : d.out(results[i], sum));
  for (int i = 0; i < 4; i++)
    slots.push_back(saturates ? d.constant(0) : sum.is_half() ? widened(d, c[i / 2], sum, i % 2) : d.in(c[i], sum));
  for (size_t part = 0; part < parts; part++)
    for (const Argument& each : {a[2 * part], a[2 * part + 1], b[part]}) slots.push_back(d.in(each, U32));
  await_whole_warp(d, d.emit(run, slots), parts);
  auto saturating_sum = [](s32 a, s32 b) { return s32(std::clamp<s64>(s64(a) + b, INT32_MIN, INT32_MAX)); };
  for (int i = 0; saturates && i < 4; i++) d.apply(saturating_sum, d.out(results[i], sum), slots[i], d.in(c[i], sum));
  for (int i = 0; sum.is_half() && i < 4; i++) {
    narrow(d, slots[i], sum, slots[i]);
    if (i % 2) pack(d, d.out(results[i / 2], U32), slots[i - 1], slots[i]);
  }
}

}  // namespace

bool decode_matrix(Decoder& d) {
  if (d.opcode == "ldmatrix" || d.opcode == "stmatrix") decode_transfer(d);
  else if (d.opcode == "mma") decode_product(d);
  else return false;
  return true;
}
