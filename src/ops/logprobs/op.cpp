#include "ops/logprobs/op.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

#include "graph/op.h"
#include "isa/limits.h"

namespace headrace::ops {
namespace {

/// The logits are an input twice, since a µop takes two regions of them.
struct LogprobsInput {
  enum : uint8_t { kStrip, kRow, kToken, kSettings };
};

Summary summary_of(std::span<const float> row, uint32_t first, uint32_t count, uint32_t token,
                   const LogprobsSettings& settings) {
  if (static_cast<int32_t>(settings.passes) <= 0) return {};
  const std::span<const float> logits = row.subspan(first, count);
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) return {.sum = NAN};

  Summary summary{.largest = std::ranges::max(logits), .token_logit = token - first < count ? row[token] : 0};
  double sum = 0;
  for (const float logit : logits) sum += std::exp(double{logit} - summary.largest);
  summary.sum = static_cast<float>(sum);
  if (const auto ranked = static_cast<uint32_t>(settings.ranked); ranked < row.size())
    summary.above =
        static_cast<float>(std::ranges::count_if(logits, [&](float logit) { return logit > row[ranked]; }));

  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), first);
  std::ranges::stable_sort(order, [&](uint32_t a, uint32_t b) { return row[a] > row[b]; });
  for (uint32_t i = 0; i < std::min(settings.listed(), count); ++i)
    summary.likeliest[i] = {row[order[i]], static_cast<float>(order[i])};
  return summary;
}

/// Sets the registers of a µop for its row.
void read_settings(Lowering& lowering, uint32_t row, const Logprobs& uop) {
  const auto width = static_cast<int32_t>(sample_tile(uop.tokens).cols);
  lowering.read(uop.passes, LogprobsInput::kSettings, row, offsetof(LogprobsSettings, passes) / 4);
  lowering.read(uop.first, LogprobsInput::kSettings, row, offsetof(LogprobsSettings, ranked) / 4);
  lowering.control(Opcode::kIadd, {.immediate = width, .dst = uop.last, .src = uop.first}, false);
  lowering.control(Opcode::kIdiv, {.immediate = width, .dst = uop.first, .src = uop.first}, false);
  lowering.control(Opcode::kIdiv, {.immediate = width, .dst = uop.last, .src = uop.last}, false);
}

void load_logits(Lowering& lowering, uint32_t row, const Logprobs& uop, uint8_t counter) {
  const TileShape tile = sample_tile(uop.tokens);
  lowering.load_woven(
      std::array{Lowering::Run{LogprobsInput::kRow, {row, 1, 0, uop.tokens}, tile, uop.first, uop.last}});
  lowering.control(Opcode::kLoop, {.dst = counter, .reg = uop.passes}, true);
  lowering.load_tiles(LogprobsInput::kStrip, {row, 1, uop.col, uop.cols}, tile, 1);
  lowering.control(Opcode::kEnd, {}, true);
}

}  // namespace

Value logprobs(Graph& graph, Value logits, Value tokens, Value settings, uint32_t strip) {
  const uint32_t rows = graph[logits].shape.rows, vocab = graph[logits].shape.cols;
  expect_shape("logprobs", graph[logits], {DType::kF32, rows, vocab});
  expect_shape("logprobs", graph[tokens], {DType::kI32, rows, 1});
  expect_shape("logprobs", graph[settings], {DType::kI32, rows, kLogprobsSettingsWords});
  require(strip != 0 && strip <= kMaxCols && strip % kSampleTileCols == 0,
          "logprobs: a strip has {} tokens; expected a multiple of {} up to {}", strip, kSampleTileCols,
          kMaxCols);

  Op op{.name = "logprobs",
        .attributes = {{"strip", strip}},
        .reaches = {Reach::kTiles, Reach::kTiles, Reach::kWindow, Reach::kTable},
        .grain = {.cols = kSummaryWords, .bytes = uint64_t{4} * std::min(strip, vocab), .heavy = true}};
  op.evaluate = [=](Matrices in, const Matrix& out) {
    for (uint32_t row = 0; row < out.rows; ++row) {
      LogprobsSettings own;
      memcpy(static_cast<void*>(&own), &in[LogprobsInput::kSettings](row, 0), sizeof own);
      for (uint32_t first = 0; first < vocab; first += strip) {
        const Summary summary =
            summary_of({&in[LogprobsInput::kRow](row, 0), vocab}, first, std::min(strip, vocab - first),
                       in[LogprobsInput::kToken].integer(row), own);
        memcpy(&out(row, first / strip * kSummaryWords), &summary, sizeof summary);
      }
    }
  };
  op.lower = [=](Lowering& lowering, const Region& region) {
    Logprobs uop{.tokens = vocab};
    for (Register* field : {&uop.passes, &uop.first, &uop.last}) *field = lowering.new_register();
    const uint8_t counter = lowering.new_register();
    const Place out = lowering.result();
    for (uint32_t row = region.row; row < region.row + region.rows; ++row) {
      uop.token = lowering.operand(LogprobsInput::kToken, {row, 1, 0, 1});
      uop.settings = lowering.operand(LogprobsInput::kSettings, {row, 1, 0, kLogprobsSettingsWords});
      uop.scratch = lowering.scratch(kLogprobsScratchBytes);
      read_settings(lowering, row, uop);
      for (uint32_t done = 0; done < region.cols; done += kSummaryWords) {
        uop.out = out.from(row - region.row, done);
        uop.col = (region.col + done) / kSummaryWords * strip;
        uop.cols = std::min(strip, vocab - uop.col);
        load_logits(lowering, row, uop, counter);
        lowering.compute(uop);
      }
    }
    return out;
  };
  return graph.add(op, {logits, logits, tokens, settings},
                   {DType::kF32, rows, ceil_div(vocab, strip) * kSummaryWords});
}

}  // namespace headrace::ops
