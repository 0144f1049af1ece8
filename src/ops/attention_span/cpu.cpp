#include <algorithm>
#include <cmath>
#include <limits>
#include <new>
#include <span>
#include <utility>

#include "isa/address.h"
#include "isa/cpu_handler.h"
#include "ops/attention/cpu_fp8.h"
#include "ops/attention/cpu_softmax.h"
#include "ops/attention_span/op.h"
#include "ops/matvec/cpu_dots.h"

namespace headrace::cpu {
namespace {

/// The queries go through a page by teams. The first team brings it into the cache for the others.
class SpanSoftmax {
 public:
  SpanSoftmax(const ops::AttentionSpan& uop, const Matrix& q) : uop_(uop) {
    for (uint32_t first = 0; first < uop.queries(); first += kTeam)
      teams_[first / kTeam].start(std::min(kTeam, uop.queries() - first), uop.head);
    for_each_query([&](RunningSoftmax& team, uint32_t own, uint32_t query) {
      widen(q.from(query / uop.group, query % uop.group * uop.head),
            {team.queries[own], RunningSoftmax::kMaxCols, 1, uop.head});
    });
  }

  /// Calls `visit(team, own, query)` for each query, whose number within its team is `own`.
  void for_each_query(const auto& visit) {
    for (uint32_t query = 0; query < uop_.queries(); ++query)
      visit(teams_[query / kTeam], query % kTeam, query);
  }

  void add_page(const Matrix& tile, uint32_t count, const std::byte* upcoming) {
    const size_t key_bytes = size_t{uop_.head} * bytes_of(tile.dtype);
    add_keys({tile, count, 0, uop_.head, upcoming});
    add_values(
        {tile.from(0, uop_.head), count, 0, uop_.head, upcoming != nullptr ? upcoming + key_bytes : nullptr});
  }

  /// Even a weight of zero would let a NaN through. So no value is read from the first such row on, and only
  /// the queries that see that row get a NaN.
  void add_fresh(const Matrix& keys, const Matrix& values) {
    const uint32_t finite = finite_rows(values), read = std::max(finite, 1U);
    add_keys({keys, read, 0, uop_.head});
    for_each_query([&](RunningSoftmax& team, uint32_t own, uint32_t query) {
      std::fill(team.scores[own] + uop_.fresh_seen_by(query), team.scores[own] + uop_.fresh,
                -std::numeric_limits<float>::infinity());
      if (uop_.fresh_seen_by(query) > finite) team.total[own] = NAN;
    });
    add_values({values, read, 0, uop_.head});
  }

 private:
  static constexpr uint32_t kTeam = ops::kAttentionMaxHeads;

  std::span<RunningSoftmax> teams() { return {teams_, ceil_div(uop_.queries(), kTeam)}; }

  /// How many of the fresh values come before the first that is not finite.
  uint32_t finite_rows(const Matrix& stored) {
    const Matrix values = as_bf16({stored, uop_.fresh, 0, uop_.head}, widened_).rows;
    const auto is_finite = [](uint16_t element) { return std::isfinite(from_bf16(element)); };
    uint32_t row = 0;
    while (row < uop_.fresh &&
           std::ranges::all_of(std::span(values.row<uint16_t>(row), uop_.head), is_finite))
      row += 1;
    return row;
  }

  void add_keys(const HeadColumns& stored) {
    HeadColumns keys = as_bf16(stored, widened_);
    for (RunningSoftmax& team : teams()) {
      team.add_keys(keys, uop_.scale, uop_.soft_cap);
      keys.upcoming = nullptr;
    }
  }

  void add_values(const HeadColumns& stored) {
    HeadColumns values = as_bf16(stored, widened_);
    for (RunningSoftmax& team : teams()) {
      team.add_values(values, uop_.scale, uop_.soft_cap);
      values.upcoming = nullptr;
    }
  }

  RunningSoftmax teams_[ops::kSpanQueries / kTeam];
  WidenedRows widened_;
  const ops::AttentionSpan& uop_;
};
static_assert(sizeof(SpanSoftmax) <= kWorkspaceFloats * sizeof(float));

}  // namespace

Task run(const ops::AttentionSpan& uop, Context& context) {
  auto& softmax = *new (context.workspace()) SpanSoftmax(uop, context.at(uop.q));
  if (uop.sinks != 0) {
    const Matrix sinks = co_await context.next_tile(ops::kSinksTile, DType::kF32);
    softmax.for_each_query([&](RunningSoftmax& team, uint32_t own, uint32_t query) {
      team.add_sink(own, sinks.get(uop.sink_of(query)));
    });
  }

  const TileShape shape = ops::attention_tile(uop.head);
  const int32_t first = context.reg(uop.first), last = context.reg(uop.last);
  const PageRange pages = pages_of(first, last, shape.rows);
  for (uint32_t page = pages.first; page < pages.first + pages.count; ++page) {
    const auto [begin, end] = rows_in_page(page, shape.rows, first, last);
    const Matrix tile = co_await context.next_tile(shape, uop.k.dtype());
    softmax.add_page(tile.from(begin, 0), end - begin, context.upcoming_tile());
  }
  if (uop.fresh != 0) softmax.add_fresh(context.at(uop.k), context.at(uop.v));

  auto* const out = context.at(uop.out).row<float>(0);
  softmax.for_each_query([&](const RunningSoftmax& team, uint32_t own, size_t query) {
    team.write_part(own, out + query * ops::part_cols(uop.head));
  });
}

}  // namespace headrace::cpu
