#include <algorithm>
#include <new>

#include "isa/cpu_handler.h"
#include "ops/experts/op.h"
#include "ops/matmul/cpu_step.h"
#include "ops/matmul/op.h"

namespace headrace::cpu {
namespace {

/// A copy of a half_panel() of packed weights, since a tile is released when the next is taken.
struct HeldWeights {
  static constexpr uint32_t kPitch = kAtomRows * kLineBytes;  // no atom is larger

  void keep(const Matrix& from, uint32_t rows) {
    for (uint32_t band = 0; band < ceil_div(rows, kAtomRows); ++band)
      std::copy_n(from.row<std::byte>(band), atom_bytes(from.encoding), &bytes[band * kPitch]);
    tile = {bytes, kPitch, from.dtype, from.encoding};
  }

  alignas(64) std::byte bytes[ops::half_panel().rows * kLineBytes];
  Matrix tile;
};

struct Workspace {
  GemmStep step;
  Column sums[2 * kPanelRows] = {};
  HeldWeights halves[2] = {};
};
static_assert(sizeof(Workspace) <= kWorkspaceFloats * sizeof(float));

}  // namespace

Task run(const ops::Matmul& uop, Context& context) {
  // The sums of a second panel of x start at column kPanelRows, and those of second weights at `second`.
  const uint32_t rows = std::min(uop.rows, kPanelRows), second = kPanelRows / uop.x_panels();
  auto& [step, sums, halves] = *new (context.workspace()) Workspace{{rows, uop.type, uop.encoding}};

  const TileShape shape = panel(uop.type);
  bool is_cut_short = false;
  for (uint32_t done = 0; done < uop.k && !is_cut_short; done += shape.cols) {
    if (uop.x_panels() == 2) {
      const uint32_t outputs = std::min(uop.cols, second);
      for (HeldWeights& half : halves)
        half.keep(co_await context.next_tile(ops::half_panel(), uop.type, uop.encoding), outputs);
      for (uint32_t first = 0; first < uop.rows; first += kPanelRows) {
        step.set_x(co_await context.next_tile(shape, uop.type), shape.cols);
        for (const uint32_t i : {0, 1}) step.multiply(halves[i].tile, outputs, &sums[first + i * second]);
      }
      continue;
    }
    step.set_x(co_await context.next_tile(shape, uop.type), std::min(shape.cols, uop.k - done));
    for (uint32_t first = 0; first < uop.weight_panels() * kPanelRows; first += kPanelRows) {
      const uint32_t outputs = std::min(kPanelRows, uop.gated ? uop.cols : uop.cols - first);
      const bool transposed = uop.transposed;
      const Matrix tile =
          co_await context.next_tile(transposed ? ops::transposed_panel() : shape, uop.type, uop.encoding);
      if (first == 0) is_cut_short = uop.grouped && context.is_cut_short();
      if (transposed) {
        step.multiply_transposed(tile, outputs, &sums[first]);
      } else {
        step.multiply(tile, outputs, &sums[first]);
      }
    }
  }

  for (uint32_t i = 0; uop.biased && i < (uop.gated ? 2 : 1); ++i)
    add_bias(co_await context.next_tile(ops::kBiasTile, DType::kBf16), rows, uop.cols, &sums[i * kPanelRows]);
  const uint32_t end = uop.x_panels() * kPanelRows;
  for (uint32_t first = 0; first < end; first += kPanelRows) {
    if (uop.gated) activate_columns(uop.activation, &sums[first], &sums[first + second], rows, uop.cols);
    for (uint32_t col = 0; uop.adds && col < uop.cols; col += panel(uop.addend).cols) {
      const uint32_t cols = std::min(panel(uop.addend).cols, uop.cols - col);
      step.add(co_await context.next_tile(panel(uop.addend), uop.addend), cols, &sums[first + col]);
    }
  }
  for (uint32_t first = 0; first < end; first += kPanelRows) {
    for (uint32_t col = 0; col < uop.cols; col += panel(uop.out).cols) {
      const Matrix out = co_await context.next_result(uop.out);
      from_columns(&sums[first + col], rows, std::min(panel(uop.out).cols, uop.cols - col), out);
    }
  }
}

}  // namespace headrace::cpu
