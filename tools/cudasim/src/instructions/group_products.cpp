// wgmma: products by a warpgroup. Each warp computes its 16 rows at once, and may use them only after the wait.
#include <set>

#include "instructions/products.h"
#include "machine/addresses.h"
#include "machine/tensor_map.h"

namespace {

constexpr u32 PARTS = 2, CHUNK = Shadow::CHUNK;

// A step's slots. A is a descriptor or four fragments.
enum { B, KEEPS_SUMS, A };

// An operand in shared memory, as its descriptor lays it out.
class SharedMatrix {
 public:
  SharedMatrix(Warp& warp, const Step& step, u64 descriptor, bool is_transposed, Hold& hold)
      : warp(warp), step(step), is_transposed(is_transposed), hold(hold) {
    auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * CHUNK; };
    leading = field(16), stride = field(32);
    span = descriptor >> 62 ? 256 >> (descriptor >> 62) : CHUNK;
    if (span > CHUNK && descriptor >> 49 & 7) fault("a swizzle's base offset is not implemented");
    auto& regions = warp.device.shared;
    auto holds_start = [&](const Region& each) { return field(0) - each.base % SHARED_SPAN < each.size; };
    auto found = std::ranges::find_if(regions, holds_start);
    if (found == regions.end()) fault(join("the descriptor's address, ", hex(field(0)), ", is in no shared variable"));
    hold.region = &*found;
    start = found->base - found->base % SHARED_SPAN + field(0);
  }

  // The fragment of the `block`-th 8 rows of A or columns of B.
  Tile fragment(u32 block, u32 part) {
    const Region& region = *hold.region;
    u32 first = start + corner(block, part), offsets[8], highest = 0;
    for (u32 row = 0; row < 8; row++) {
      offsets[row] = swizzled(first + row * span, span) - region.base;
      highest = std::max(highest, offsets[row]);
    }
    if (u64(highest) + CHUNK > region.size)
      fault(join("out-of-bounds read at offset ", s32(highest), " in ", region.name, " of ", region.size, " bytes"));
    hold.offsets.insert(hold.offsets.end(), offsets, offsets + 8);
    Tile tile;
    for (u32 row = 0; row < 8; row++) std::memcpy(tile.rows[row], region.data + offsets[row], CHUNK);
    return is_transposed ? tile.transposed() : tile;
  }

 private:
  Warp& warp;
  const Step& step;
  bool is_transposed;
  Hold& hold;
  u32 start, leading, stride, span;

  u32 corner(u32 block, u32 part) const {
    if (span == CHUNK) return block * stride + part * leading;
    if (!is_transposed) return block * stride + part * CHUNK;
    return block * CHUNK % span + block * CHUNK / span * leading + part * stride;
  }

  [[noreturn]] void fault(const std::string& what) const { warp.fault(step, 0, CUDA_ERROR_ILLEGAL_ADDRESS, what); }
};

const u32* words_of(const Tile& tile) { return reinterpret_cast<const u32*>(&tile); }

u64 descriptor_in(const Warp& warp, const Step& step, Slot slot) {
  const u64* values = warp.lanes<u64>(slot);
  if (Mask others = lanes_where([&](u32 lane) { return values[lane] != values[0]; }))
    warp.fault(step, first_lane(others), CUDA_ERROR_LAUNCH_FAILED, "the lanes disagree on a matrix descriptor");
  return values[0];
}

Warpgroup& group_of(Warp& warp) { return warp.device.warpgroups[warp.number / Warpgroup::WARPS]; }

template <class Format>
SharedOperand& take_b(Warp& warp, const Step& step, const GroupProduct& shape) {
  using P = Product<Format>;
  Warpgroup& group = group_of(warp);
  u64 descriptor = descriptor_in(warp, step, step.slots[B]), index = warp.products_issued++ - group.retired;
  if (index == group.operands.size()) {
    SharedOperand& fresh = group.operands.emplace_back(&step, descriptor);
    if (!group.spares.empty()) fresh.decoded = std::move(group.spares.back()), group.spares.pop_back();
    fresh.decoded.resize(shape.columns / 8 * PARTS * P::B_PART);
    fresh.hold.offsets.reserve(shape.columns * PARTS);
    SharedMatrix matrix(warp, step, descriptor, shape.transposes_b, fresh.hold);
    for (u32 at = 0; at < shape.columns / 8 * PARTS; at++)
      P::decode_b(words_of(matrix.fragment(at / PARTS, at % PARTS)),
                  reinterpret_cast<P::T*>(&fresh.decoded[at * P::B_PART]));
    fresh.hold.take(warp, step, 0);
  }
  SharedOperand& operand = group.operands[index];
  if (operand.step != &step || operand.descriptor != descriptor)
    warp.fault(step, 0, CUDA_ERROR_LAUNCH_FAILED, "another warp of the warpgroup has another wgmma or another B here");
  operand.issues++;
  return operand;
}

template <class Format>
void take_a(Warp& warp, const Step& step, const GroupProduct& shape, Product<Format>& product, Hold& hold) {
  if (shape.has_a_in_registers) {
    for (int at = 0; at < 4; at++) product.set_a(at / 2, at % 2, warp.lanes<u32>(step.slots[A + at]), shape.is_negated);
    return;
  }
  SharedMatrix matrix(warp, step, descriptor_in(warp, step, step.slots[A]), shape.transposes_a, hold);
  for (int at = 0; at < 4; at++) {
    Tile tile = matrix.fragment(warp.number % Warpgroup::WARPS * 2 + at % 2, at / 2);
    product.set_a(at / 2, at % 2, words_of(tile), shape.is_negated);
  }
  hold.take(warp, step, 0);
}

// Two registers hold the sums of 8 columns in float16.
void accumulate_halves(Warp& warp, const Product<F16>& product, const float* b, const Slot* slots, bool keeps_sums) {
  float values[4][LANES], *sums[] = {values[0], values[1], values[2], values[3]};
  for (int index = 0; index < 4; index++)
    for (int lane = 0; lane < LANES; lane++)
      values[index][lane] = keeps_sums ? F16::element(warp.lanes<u32>(slots[index / 2])[lane], index % 2) : 0;
  product.accumulate(b, PARTS, sums, sums);
  for (int index = 0; index < 2; index++)
    for (int lane = 0; lane < LANES; lane++)
      warp.lanes<u32>(slots[index])[lane] = to_f16(values[2 * index][lane]) | to_f16(values[2 * index + 1][lane]) << 16;
}

template <class Format>
void multiply(Warp& warp, const Step& step, Mask mask) {
  using P = Product<Format>;
  using T = P::T;
  static constexpr T ZEROS[LANES] = {};
  static constexpr const T* NO_SUMS[] = {ZEROS, ZEROS, ZEROS, ZEROS};
  warp.require_whole(step, mask);
  const GroupProduct& shape = warp.device.kernel.products[step.detail];
  PendingProduct& pending = warp.products.emplace_back(warp.product_group, &take_b<Format>(warp, step, shape));
  P product;
  take_a(warp, step, shape, product, pending.a);
  bool keeps_sums = warp.lanes<u32>(step.slots[KEEPS_SUMS])[0] & 1;
  const T* b = reinterpret_cast<const T*>(pending.b->decoded.data());
  for (u32 block = 0; block < shape.columns / 8; block++, b += PARTS * P::B_PART) {
    if constexpr (std::is_same_v<Format, F16>)
      if (shape.has_half_sums) {
        accumulate_halves(warp, product, b, &shape.sums[2 * block], keeps_sums);
        continue;
      }
    T* sums[4];
    for (int index = 0; index < 4; index++) sums[index] = warp.lanes<T>(shape.sums[4 * block + index]);
    product.accumulate(b, PARTS, keeps_sums ? sums : NO_SUMS, sums);
  }
  for (Slot slot : shape.sums) warp.producing_group(slot) = warp.product_group;
  P::count(warp.device.counters, shape.columns, PARTS);
  if (pending.b->issues == Warpgroup::WARPS) group_of(warp).spares.push_back(std::move(pending.b->decoded));
}

void commit(Warp& warp, const Step& step, Mask mask) {
  warp.require_whole(step, mask);
  warp.product_group++;
}

// All but the newest `detail` groups end.
void await(Warp& warp, const Step& step, Mask mask) {
  warp.require_whole(step, mask);
  if (warp.product_group - warp.awaited_product_group > step.detail + 1)
    warp.awaited_product_group = warp.product_group - step.detail - 1;
  for (; !warp.products.empty() && warp.products[0].group <= warp.awaited_product_group; warp.products.pop_front()) {
    PendingProduct& product = warp.products[0];
    product.a.let_go(warp.device.clock);
    if (++product.b->waits < Warpgroup::WARPS) continue;
    product.b->hold.let_go(warp.device.clock);
    group_of(warp).operands.pop_front();
    group_of(warp).retired++;
  }
}

void decode_product(Decoder& d) {
  Type sum = d.take_type(), factor = d.take_type();
  if (d.take_type() != factor) d.reject();
  bool is_integer = !factor.is_float(), has_half_sums = sum == Type{Type::Float, 16} && factor == sum;
  if (!has_half_sums && sum != (is_integer ? Type{Type::Signed, 32} : F32)) d.reject();
  GroupProduct shape{.has_a_in_registers = d.argument(1).kind == Argument::List, .has_half_sums = has_half_sums};
  for (const Argument& each : d.argument(0).parts()) shape.sums.push_back(d.out(each, U32));
  shape.columns = shape.sums.size() * (has_half_sums ? 4 : 2);
  if (shape.columns % 8 || shape.columns > 256 || !d.take(join("m64n", shape.columns, "k", 256 / factor.bits)))
    d.reject();

  // After the predicate come two signs for floats, and for 16 bits whether the operands in memory are transposed.
  size_t count = is_integer ? 4 : factor.bits != 16 ? 6 : shape.has_a_in_registers ? 7 : 8;
  if (d.argument_count() != count) d.reject("the operands do not match the types");
  shape.is_negated = count > 4 && d.argument(4).value != d.argument(5).value;
  shape.transposes_a = count == 8 && d.argument(6).value;
  shape.transposes_b = count > 6 && d.argument(count - 1).value;

  std::vector<Slot> slots{d.in(2, U64), d.in(3, PREDICATE)};
  for (const Argument& each : d.argument(1).parts()) slots.push_back(d.in(each, shape.has_a_in_registers ? U32 : U64));
  if (shape.has_a_in_registers && slots.size() != A + 4) d.reject();
  Handler run = with_format(d, factor, []<class Format>(Format) { return multiply<Format>; });
  d.emit_aligned(run, slots).detail = d.kernel.products.size();
  d.kernel.products.push_back(std::move(shape));
  d.kernel.computes_floats = true;
}

}  // namespace

bool decode_group_product(Decoder& d) {
  if (d.opcode != "wgmma") return false;
  d.require_hopper(80, true);
  if (!d.take("sync") || !d.take("aligned")) d.reject();
  if (d.take("mma_async")) decode_product(d);
  else if (d.take("commit_group")) d.emit_aligned(commit, {});
  else if (d.take("wait_group")) d.emit_aligned(await, {}).detail = d.argument(0).value;
  else if (!d.take("fence")) d.reject();
  return true;
}

void find_uses_of_sums(Kernel& kernel) {
  std::set<Slot> sums;
  for (const GroupProduct& product : kernel.products) sums.insert(product.sums.begin(), product.sums.end());
  for (size_t known = 0; std::exchange(known, sums.size()) < sums.size();)
    for (const Step& step : kernel.steps)
      if (step.is_move && !step.slots[2] && sums.contains(step.slots[1])) sums.insert(step.slots[0]);
  for (Step& step : kernel.steps)
    step.touches_sums = std::ranges::any_of(step.slots, [&](Slot slot) { return sums.contains(slot); });
}
