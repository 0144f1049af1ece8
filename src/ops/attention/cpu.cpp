#include <algorithm>
#include <array>
#include <limits>
#include <new>

#include "isa/address.h"
#include "isa/cpu_handler.h"
#include "ops/attention/cpu_fp8.h"
#include "ops/attention/cpu_softmax.h"
#include "ops/attention/op.h"
#include "ops/matvec/cpu_dots.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

/// Turns a head's `count` new scores into weights, and rescales what it has summed to its new largest score.
void weigh(RunningSoftmax& state, uint32_t head, uint32_t count, float scale) {
  float* scores = state.scores[head];
  const Vector lowest = hn::Set(kF32, -std::numeric_limits<float>::infinity());
  Vector largest = hn::Set(kF32, state.largest[head]);
  for (uint32_t key = 0; key < count; key += kLanes) {
    const Vector scaled = hn::Mul(hn::Load(kF32, scores + key), hn::Set(kF32, scale));
    const Vector masked = hn::IfThenElse(hn::FirstN(kF32, count - key), scaled, lowest);
    hn::Store(masked, kF32, scores + key);
    largest = hn::Max(largest, masked);
  }
  largest = hn::Set(kF32, largest_of(largest));

  Vector total = hn::Zero(kF32);
  for (uint32_t key = 0; key < count; key += kLanes) {
    const Vector weights = exp(hn::Sub(hn::Load(kF32, scores + key), largest));
    hn::Store(weights, kF32, scores + key);
    total = hn::Add(total, weights);
  }

  const Vector decay = exp(hn::Sub(hn::Set(kF32, state.largest[head]), largest));
  state.largest[head] = hn::GetLane(largest);
  state.total[head] = state.total[head] * hn::GetLane(decay) + sum_of(total);
  for (uint32_t col = 0; col < state.head_cols; col += kLanes) {
    hn::Store(hn::Mul(hn::Load(kF32, state.sums[head] + col), decay), kF32, state.sums[head] + col);
  }
}

/// Adds the weighted values to the sums of kHeads heads, which share each unpacked value.
template <uint32_t kHeads>
void add_values(RunningSoftmax& state, uint32_t first_head, const Matrix& values, uint32_t count,
                const std::byte* upcoming) {
  constexpr uint32_t kWidth = kAccumulators / 4;  // vectors of a row; they never span more than 64 columns
  for (uint32_t col = 0; col < state.head_cols; col += kWidth * kLanes) {
    Vector sums[kHeads * kWidth];
    const auto sums_at = [&](uint32_t i) {
      return &state.sums[first_head + i / kWidth][col + i % kWidth * kLanes];
    };
    HWY_UNROLL(16)
    for (uint32_t i = 0; i < kHeads * kWidth; ++i) sums[i] = hn::Load(kF32, sums_at(i));
    for (uint32_t key = 0; key < count; ++key) {
      for (uint32_t line = 0; line < 2 * kWidth * kLanes; line += 64) {
        prefetch(upcoming + key * values.pitch + 2 * col + line);
      }
      HWY_UNROLL(16)
      for (uint32_t i = 0; i < kHeads * kWidth; ++i) {
        const Vector value = load_bf16(values.row<uint16_t>(key) + col + size_t{i % kWidth} * kLanes);
        sums[i] = hn::MulAdd(hn::Set(kF32, state.scores[first_head + i / kWidth][key]), value, sums[i]);
      }
    }
    HWY_UNROLL(16)
    for (uint32_t i = 0; i < kHeads * kWidth; ++i) hn::Store(sums[i], kF32, sums_at(i));
  }
}

void absorb_scores(RunningSoftmax& state, const Matrix& values, uint32_t count, float scale,
                   const std::byte* upcoming) {
  for (uint32_t head = 0; head < state.heads; ++head) weigh(state, head, count, scale);
  constexpr std::array kByHeads{add_values<1>, add_values<2>, add_values<3>, add_values<4>};
  for (uint32_t head = 0; head < state.heads; head += kByHeads.size()) {
    kByHeads[std::min<size_t>(state.heads - head, kByHeads.size()) - 1](state, head, values, count, upcoming);
  }
}

/// `cols` is a multiple of a cache line.
void widen_fp8(const Matrix& from, uint32_t rows, uint32_t cols, uint16_t* to, const std::byte* upcoming) {
  constexpr hn::Rebind<uint8_t, Floats> kU8;
  for (uint32_t row = 0; row < rows; ++row) {
    for (uint32_t line = 0; upcoming != nullptr && line < cols; line += 64)
      prefetch(upcoming + row * from.pitch + line);
    for (uint32_t col = 0; col < cols; col += kLanes, to += kLanes) {
      // A subnormal is first read as if it had a leading one. Float32's own subnormals would be slow.
      const Words codes = hn::PromoteTo(kU32, hn::LoadU(kU8, from.row<uint8_t>(row) + col));
      const Words magnitude = hn::And(codes, hn::Set(kU32, 0x7F));
      const Vector normal =
          hn::BitCast(kF32, hn::Add(hn::ShiftLeft<20>(magnitude), hn::Set(kU32, 120 << 23)));
      const Vector least_normal = hn::Set(kF32, 0x1p-6F);
      const Vector finite = hn::Min(normal, hn::Sub(hn::Add(normal, normal), least_normal));
      const Words size = hn::IfThenElse(hn::Eq(magnitude, hn::Set(kU32, 0x7F)), hn::Set(kU32, 0x7FFF),
                                        hn::ShiftRight<16>(hn::BitCast(kU32, finite)));
      const Words bits = hn::Or(size, hn::ShiftLeft<8>(hn::Xor(codes, magnitude)));
      hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, bits)), kU16, to);
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(absorb_scores);
HWY_EXPORT(widen_fp8);

Matrix WidenedRows::of(const Matrix& from, uint32_t rows, uint32_t cols, const std::byte* upcoming) {
  if (from.dtype != DType::kFp8) return from;
  HWY_DYNAMIC_DISPATCH(widen_fp8)(from, rows, cols, elements_, upcoming);
  return {reinterpret_cast<std::byte*>(elements_), size_t{cols} * 2, DType::kBf16};
}

namespace {

struct AttentionWorkspace {
  RunningSoftmax groups[ops::kAttentionMaxKvHeads];
  WidenedRows keys, values;  // of the current page

  void attend(RunningSoftmax& state, Matrix new_keys, Matrix new_values, uint32_t count, float scale,
              const std::byte* upcoming) {
    const uint32_t head_cols = state.head_cols;
    if (new_keys.dtype == DType::kFp8) {
      new_keys = keys.of(new_keys, count, head_cols, upcoming);
      new_values =
          values.of(new_values, count, head_cols, upcoming != nullptr ? upcoming + head_cols : nullptr);
      upcoming = nullptr;
    }
    const Matrix scores{reinterpret_cast<std::byte*>(state.scores), sizeof state.scores[0], DType::kF32};
    std::fill_n(scores.data, state.heads * scores.pitch, std::byte{0});
    add_dots(queries_of(state), new_keys, count, scores, {upcoming});
    const std::byte* upcoming_values =
        upcoming != nullptr ? upcoming + size_t{2} * head_cols : new_values.data;
    HWY_DYNAMIC_DISPATCH(absorb_scores)(state, new_values, count, scale, upcoming_values);
  }

  static WideRows queries_of(RunningSoftmax& state) {
    return {state.queries[0], RunningSoftmax::kMaxCols, state.heads, state.head_cols};
  }
};
static_assert(sizeof(AttentionWorkspace) <= kWorkspaceFloats * sizeof(float));

}  // namespace

Task run(const ops::Attention& uop, Context& context) {
  const uint32_t row = std::min<uint32_t>(context.reg(uop.row), uop.rows - 1);
  const uint32_t head_cols = uop.head, groups = uop.kv_head_count(), heads = uop.cols / head_cols / groups;
  auto& work = *new (context.workspace()) AttentionWorkspace;
  for (uint32_t group = 0; group < groups; ++group) {
    work.groups[group].start(heads, head_cols);
    widen({context.at(uop.q).from(row, group * heads * head_cols).data, size_t{head_cols} * 2, DType::kBf16},
          AttentionWorkspace::queries_of(work.groups[group]));
  }

  const TileShape shape = ops::attention_tile(head_cols);
  const int32_t first = context.reg(uop.first);
  const int32_t last = context.reg(uop.last);
  const PageRange pages = pages_of(first, last, shape.rows);
  for (uint32_t page = pages.first; page < pages.first + pages.count; ++page) {
    // Rows outside the range are never read: another core may be appending to them.
    const int64_t start = int64_t{page} * shape.rows;
    const auto begin = static_cast<uint32_t>(std::max<int64_t>(first - start, 0));
    const auto end = static_cast<uint32_t>(std::min<int64_t>(last - start, shape.rows));
    for (uint32_t group = 0; group < groups; ++group) {
      const Matrix tile = co_await context.next_tile(shape, uop.k.dtype());
      work.attend(work.groups[group], tile.from(begin, 0), tile.from(begin, head_cols), end - begin,
                  uop.scale, context.upcoming_tile());
    }
  }

  const Matrix out = context.at(uop.out);
  for (uint32_t group = 0; group < groups; ++group) {
    RunningSoftmax& state = work.groups[group];
    if (uop.fresh != 0) {
      work.attend(state, context.at(uop.k).from(row, group * head_cols),
                  context.at(uop.v).from(row, group * head_cols), uop.fresh, uop.scale, nullptr);
    }
    for (uint32_t head = 0; head < heads; ++head) {
      const size_t number = size_t{group} * heads + head;
      if (uop.variant == ops::Attention::kPart) {
        state.write_part(head, out.row<float>(0) + number * ops::part_cols(head_cols));
      } else {
        state.write(head, out.row<uint16_t>(0) + number * head_cols);
      }
    }
  }
}

}  // namespace headrace::cpu
#endif
