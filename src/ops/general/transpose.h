#pragma once

#include "headrace/operator.h"

namespace headrace::general {

struct Transpose {
  static constexpr auto kName = "transpose";
  static constexpr std::array kInputs{"a"};

  static Shape infer(op::Shapes in, DType result) { return {result, in[0].cols, in[0].rows}; }

  /// Each row of the input is a copy of its own, so a piece reads whole lines of memory.
  static op::Tilings tilings() { return {{.rows = 64, .heavy = true}}; }

  static op::Footprint footprint(Region piece) {
    return {{{{piece.col, piece.cols, piece.row, piece.rows}}}};
  }

  static void reference(op::Matrices in, Matrix out) {
    out.fill([&](uint32_t i, uint32_t j) { return in[0](j, i); });
  }

  HEADRACE_HANDLER static void run(auto& on) {
    const auto a = on.in(0), out = on.out();
    on.for_each_cell(on.piece.rows, on.piece.cols,
                     [&](uint32_t i, uint32_t j) { out.set(i, j, a.get(j, i)); });
  }
};

}  // namespace headrace::general
