// An operator with two results, and a state that it updates in place: one step of the delta rule. Each row is
// a head, whose state S is [8, values] by rows.
//
//   error = v - k (decay * S)        S' = decay * S + kᵀ error        o = q S'
#pragma once

#include "headrace/operator.h"

namespace headrace::samples {

struct DeltaRule {
  static constexpr auto kName = "delta_rule";
  static constexpr std::array kInputs{"state", "q", "k", "v"};
  static constexpr uint8_t kUpdates = 0;
  static constexpr uint32_t kKeys = 8;

  float decay = 1;
  uint16_t values = 0;
  uint8_t streams = 0;  // whether the state comes as tiles

  void fields(auto field) { HEADRACE_FIELDS(field, decay, values, streams); }

  /// A row has o, the error, and then S'.
  Shape infer(op::Shapes in, DType /*result*/) {
    const uint32_t heads = in[0].rows;
    op::expect(in[3].cols <= 512 && in[0].cols == kKeys * in[3].cols, "`state` to be [heads, 8 * values]");
    op::expect(in[1].cols == kKeys && in[2].cols == kKeys, "`q` and `k` to be 8 wide");
    op::expect(in[1].rows == heads && in[2].rows == heads && in[3].rows == heads, "a row for each head");
    values = in[3].cols;
    return {in[0].dtype, heads, (2 + kKeys) * values};
  }

  op::Widths results() const { return {values, values}; }
  static op::Tilings tilings() { return {{.rows = 1, .cols = op::kWhole, .heavy = true}}; }

  HEADRACE_PORTABLE op::Footprint footprint(Region piece) const {
    const Region state{piece.row, piece.rows, 0, kKeys * values};
    const Region q{piece.row, piece.rows, 0, kKeys}, v{piece.row, piece.rows, 0, values};
    op::Footprint needs{{{state}, {q}, {q}, {v}}};
    if (streams != 0) needs.inputs[0].tile = {1, state.cols};
    return needs;
  }

  void reference(op::Matrices in, Matrix out) const {
    op::Cpu::for_each_cell(out.rows, values, [&](uint32_t head, uint32_t j) {
      double error = in[3](head, j), o = 0;
      for (uint32_t i = 0; i < kKeys; ++i)
        error -= double{in[2](head, i)} * decay * in[0](head, i * values + j);
      for (uint32_t i = 0; i < kKeys; ++i) {
        const double next = double{decay} * in[0](head, i * values + j) + in[2](head, i) * error;
        out(head, (2 + i) * values + j) = static_cast<float>(next);
        o += in[1](head, i) * next;
      }
      out(head, j) = static_cast<float>(o);
      out(head, values + j) = static_cast<float>(error);
    });
  }

  HEADRACE_HANDLER void run(auto& on, const auto& tile) const {
    on.for_each_cell(1, values, [&](uint32_t /*row*/, uint32_t j) {
      step(on, tile.region.row - on.piece.row, j, tile, 0);
    });
  }

  HEADRACE_HANDLER void run(auto& on) const {
    if (streams != 0) return;
    on.for_each_cell(on.piece.rows, values,
                     [&](uint32_t head, uint32_t j) { step(on, head, j, on.in(0), head); });
  }

  /// Computes column `j` of a head, whose S is in `row` of `state`.
  HEADRACE_HANDLER void step(auto& on, uint32_t head, uint32_t j, const auto& state, uint32_t row) const {
    float error = on.in(3).get(head, j), o = 0;
    for (uint32_t i = 0; i < kKeys; ++i)
      error -= on.in(2).get(head, i) * decay * state.get(row, i * values + j);
    for (uint32_t i = 0; i < kKeys; ++i) {
      const float next = decay * state.get(row, i * values + j) + on.in(2).get(head, i) * error;
      on.out().set(head, (2 + i) * values + j, next);
      o += on.in(1).get(head, i) * next;
    }
    on.out().set(head, j, o);
    on.out().set(head, values + j, error);
  }
};

}  // namespace headrace::samples
