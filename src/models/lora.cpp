#include "models/lora.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "isa/require.h"
#include "ops/elementwise/op.h"
#include "ops/low_rank/op.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"

namespace headrace::llm {
namespace {

using enum DType;

constexpr const char* kRankMask = "rank_mask";        // f32 [rows, listed]: 1 for a row's ranks, or else 0
constexpr const char* kShrinkPages = "shrink_pages";  // this and the next two are an ops::RankList
constexpr const char* kExpandPages = "expand_pages";
constexpr const char* kLiveRanks = "live_ranks";

bool lists_pages(const StepShape& shape) { return shape.rows() <= ops::kMatvecMaxRows; }

}  // namespace

std::array<TensorDecl, 2> factors_of(const Weight& weight, uint32_t ranks) {
  const Layout& base = weight.layout;
  return {TensorDecl{.name = weight.name + "_shrink",
                     .layout = {.planes = base.planes, .rows = ranks, .cols = base.cols}},
          TensorDecl{.name = weight.name + "_expand",
                     .layout = {.planes = base.planes, .rows = ranks, .cols = base.rows}}};
}

Lora::Lora(PoolShape pool, uint32_t step_ranks, bool overlaps)
    : pool_(std::move(pool)), step_ranks_(step_ranks), overlaps_(overlaps) {}

uint32_t Lora::listed_ranks(const StepShape& shape) const {
  uint32_t listed = 2 * kPageRanks;
  while (listed < step_ranks_) listed *= 4;
  return lists_pages(shape) ? std::min(listed, pool_.ranks) : pool_.ranks;
}

void Lora::declare_inputs(StepBuilder& step) const {
  const uint32_t listed = listed_ranks(step.shape);
  step.input(kRankMask, {.dtype = kF32, .rows = step.shape.rows(), .cols = listed});
  if (!lists_pages(step.shape)) return;
  step.input(kShrinkPages, {.dtype = kI32, .cols = listed / ops::kShrinkPageRanks});
  step.input(kExpandPages, {.dtype = kI32, .cols = listed / ops::kExpandPageRanks});
  step.input(kLiveRanks, {.dtype = kI32});
}

Value Lora::apply(StepBuilder& step, const Linear& layer, Value x, Value y, DType result) const {
  Graph& g = step.graph;
  const auto named = [&](const char* suffix, Value value) { return g.named(layer.name + suffix, value); };
  const auto [shrink, expand] = factors_of(*layer.matrix.weight, pool_.ranks);
  const Value shrinks = g.plane(step.tensor(shrink.name, shrink.layout), layer.matrix.plane);
  const Value expands = g.plane(step.tensor(expand.name, expand.layout), layer.matrix.plane);
  const Value mask = step.inputs.at(kRankMask);
  if (lists_pages(step.shape)) {
    const ops::RankList list{step.inputs.at(kShrinkPages), step.inputs.at(kExpandPages),
                             step.inputs.at(kLiveRanks)};
    const Value shrunk = named("_shrunk", ops::shrink(g, x, mask, shrinks, list));
    return named("_adapted", ops::expand(g, y, shrunk, expands, list, result, overlaps_));
  }
  const Value all = named("_shrunk", ops::matmul(g, x, shrinks, kF32));
  const Value own = named("_masked", ops::mul(g, all, mask, kBf16));
  const Value gain = named("_expanded", ops::transposed_matmul(g, own, expands, kF32));
  return named("_adapted", ops::add(g, gain, y, result));
}

Tables Lora::tables(const StepShape& shape, const PagesByRow& rows, bool shares_pages) const {
  const uint32_t listed = listed_ranks(shape);
  std::vector<int32_t> mask(size_t{shape.rows()} * listed),
      list(lists_pages(shape) ? 0 : listed / kPageRanks);
  std::iota(list.begin(), list.end(), 0);
  for (size_t row = 0; row < rows.size(); ++row) {
    for (const int32_t page : rows[row]) {
      const size_t place = shares_pages ? std::ranges::find(list, page) - list.begin() : std::ssize(list);
      if (place == list.size()) list.push_back(page);
      ensure(list.size() * kPageRanks <= listed, "a step lists all the ranks of its rows");
      std::fill_n(&mask[row * listed + place * kPageRanks], kPageRanks, std::bit_cast<int32_t>(1.0F));
    }
  }
  if (!lists_pages(shape)) return {{kRankMask, mask}};

  const auto live = static_cast<int32_t>(list.size() * kPageRanks);
  list.resize(listed / kPageRanks);
  constexpr int32_t kShrinkPagesInOne = kPageRanks / ops::kShrinkPageRanks;
  std::vector<int32_t> shrink_pages;
  for (const int32_t page : list) {
    for (int32_t i = 0; i < kShrinkPagesInOne; ++i) shrink_pages.push_back(page * kShrinkPagesInOne + i);
  }
  return {{kRankMask, mask}, {kShrinkPages, shrink_pages}, {kExpandPages, list}, {kLiveRanks, {live}}};
}

}  // namespace headrace::llm
