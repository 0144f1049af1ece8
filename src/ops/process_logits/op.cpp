#include "ops/process_logits/op.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "graph/op.h"

namespace headrace::ops {
namespace {

struct ProcessInput {
  enum : uint8_t { kLogits, kMasks, kSettings, kEdits };
};

void process_row(Matrices in, uint32_t row, const Matrix& out) {
  ProcessSettings settings;
  memcpy(static_cast<void*>(&settings), &in[ProcessInput::kSettings](row, 0), sizeof settings);
  for (uint32_t token = 0; token < out.cols; ++token) {
    const bool is_set = (bits_as<uint32_t>(in[ProcessInput::kMasks](row, token / 32)) >> token % 32 & 1) != 0;
    out(row, token) = masked(in[ProcessInput::kLogits](row, token), settings.is_masked == 0 || is_set);
  }
  const auto count = static_cast<int32_t>(in[ProcessInput::kEdits].rows * kEditsPerTile);
  for (const EditList& list : {settings.shared, settings.own}) {
    for (int32_t number = std::max(list.begin, 0); number < std::min(list.end, count); ++number) {
      const float* const words =
          &in[ProcessInput::kEdits](number / kEditsPerTile, number % kEditsPerTile * 2);
      const Edit edit{bits_as<uint32_t>(words[0]), words[1]};
      if (edit.token() < out.cols)
        out(row, edit.token()) = edit.applied_to(out(row, edit.token()), settings.repetition_penalty);
    }
  }
}

/// Loads the tiles of the list that lies at `offset` in a row's settings, which it numbers in two registers.
void load_list(Lowering& lowering, uint32_t row, size_t offset, uint32_t tiles, uint8_t first, uint8_t last) {
  constexpr auto kPerTile = static_cast<int32_t>(kEditsPerTile);
  lowering.read(first, ProcessInput::kSettings, row, (offset + offsetof(EditList, begin)) / 4);
  lowering.read(last, ProcessInput::kSettings, row, (offset + offsetof(EditList, end)) / 4);
  lowering.control(Opcode::kIdiv, {.immediate = kPerTile, .dst = first, .src = first}, false);
  lowering.control(Opcode::kIadd, {.immediate = kPerTile - 1, .dst = last, .src = last}, false);
  lowering.control(Opcode::kIdiv, {.immediate = kPerTile, .dst = last, .src = last}, false);
  lowering.load_woven(std::array{
      Lowering::Run{ProcessInput::kEdits, {0, tiles, 0, kEditTileCols}, {1, kEditTileCols}, first, last}});
}

}  // namespace

Value process_logits(Graph& graph, Value logits, Value masks, Value settings, Value edits) {
  const uint32_t rows = graph[logits].shape.rows, tokens = graph[logits].shape.cols,
                 tiles = graph[edits].shape.rows;
  expect_shape("process_logits", graph[logits], {DType::kF32, rows, tokens});
  expect_shape("process_logits", graph[masks], {DType::kI32, rows, mask_words(tokens)});
  expect_shape("process_logits", graph[settings], {DType::kI32, rows, kProcessSettingsWords});
  expect_shape("process_logits", graph[edits], {DType::kI32, tiles, kEditTileCols});

  // Every strip reads all of its row's edits, so narrower strips would gain nothing.
  constexpr uint32_t kLeastStrip = 8 * ProcessLogits::kGrain;
  Op op{.name = "process_logits",
        .reaches = {Reach::kWindow, Reach::kWindow, Reach::kTable, Reach::kTiles},
        .grain = {.cols = kLeastStrip, .bytes = uint64_t{4} * kLeastStrip, .heavy = true}};
  op.evaluate = [](Matrices in, const Matrix& out) {
    for (uint32_t row = 0; row < out.rows; ++row) process_row(in, row, out);
  };
  op.lower = [=](Lowering& lowering, const Region& region) {
    ProcessLogits uop{.col = region.col, .cols = region.cols, .tiles = tiles};
    for (Register* field : {&uop.shared_first, &uop.shared_last, &uop.own_first, &uop.own_last})
      *field = lowering.new_register();
    const auto [in, out] = lowering.operand_and_result(ProcessInput::kLogits);
    for (uint32_t row = region.row; row < region.row + region.rows; ++row) {
      uop.out = out.from(row - region.row, 0);
      uop.logits = in.from(row - region.row, 0);
      uop.mask = lowering.operand(ProcessInput::kMasks, {row, 1, region.col / 32, mask_words(region.cols)});
      uop.settings = lowering.operand(ProcessInput::kSettings, {row, 1, 0, kProcessSettingsWords});
      load_list(lowering, row, offsetof(ProcessSettings, shared), tiles, uop.shared_first, uop.shared_last);
      load_list(lowering, row, offsetof(ProcessSettings, own), tiles, uop.own_first, uop.own_last);
      lowering.compute(uop);
    }
    return out;
  };
  return graph.add(op, {logits, masks, settings, edits}, {DType::kF32, rows, tokens});
}

}  // namespace headrace::ops
