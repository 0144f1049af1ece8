// The µop: x [rows, k] times the transpose of weights [cols, k], summed in float32. rows <= 128 and cols <=
// 256. Both are of `type`; a GPU reads f32 as tf32. With `adds`, an addend [rows, cols] is added to the sums.
// With `gated` there are second weights, cols <= 128, and the result is the `activation` of both products.
// With `transposed` the weights are bf16 [k, cols], cols <= 128, and a step has a transposed_panel().
// Weights in a packed `encoding` need bf16, a `k` that is a multiple of 64, and `async` and `hold`.
//
// Everything comes and goes as panels:
//   - a weave of x and of each 128 rows of the weights, a line of k at each *step*;
//   - the addend, from the left;
//   - if it is `biased`, not panels but a kBiasTile for the weights and for any second weights;
//   - the result, of type `out`, from the left.
// With `async`, the tensor cores may still read a step's panels until the next step's wgmma instructions have
// begun. With `hold`, the panels are released only then.
//
// With `grouped`, the weave may be one that `skips`.
//
// With packed weights, `rows` may also be 256, so that each weight is widened once for *two panels* of x.
// Then cols is 128, or at most 64 if it is `gated`. A step has two half_panel() tiles of weights and then the
// panels of x. The addend and the result come and go as for the first 128 rows, and then as for the others.
//
// A node with the attributes `from` and `k` is a partial sum, as for matvec. A third input is the second
// weights if it has the attribute `gated`, and otherwise the addend.
#pragma once

#include <optional>

#include "isa/operator.h"
#include "ops/elementwise/activation.h"

namespace headrace::ops {

/// A step of a matmul's weights, if they are `transposed`.
HEADRACE_PORTABLE constexpr TileShape transposed_panel() { return {kLineBytes / 2, kPanelRows}; }

/// A step of half of a matmul's weights, if it has two panels of x.
HEADRACE_PORTABLE constexpr TileShape half_panel() { return {kPanelRows / 2, kLineBytes / 2}; }

/// Whether a matmul of such weights may have two panels of x.
constexpr bool takes_two_panels(Encoding weights) { return is_packed(weights) && weights != Encoding::kF16; }

struct Matmul {
  static constexpr Mnemonic kMnemonics[]{{.name = "matmul", .tier = Tier::kWide, .gives_tiles = true}};

  DType type = DType::kBf16, out = DType::kBf16, addend = DType::kBf16;
  Flag gated, adds, async, hold, transposed, grouped, biased;
  Encoding encoding = Encoding::kRows;
  Activation activation = Activation::kSilu;
  uint32_t rows = 0, cols = 0, k = 0;

  void fields(auto field) {
    HEADRACE_FIELDS(field, rows, cols, k, type, out, gated, activation, adds, addend, async, hold, transposed,
                    grouped, biased, encoding);
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;

  /// In each step.
  HEADRACE_PORTABLE uint32_t x_panels() const { return rows > kPanelRows ? 2 : 1; }
  HEADRACE_PORTABLE uint32_t weight_panels() const { return gated || cols > kPanelRows ? 2 : 1; }
};

/// x [rows, k] and weights [n, k], both bf16 or both f32, give [rows, n]. A few rows of bf16 make a matvec.
Value matmul(Graph& graph, Value x, Value weights, DType result);

/// x [rows, k] and weights [k, n], both bf16, give [rows, n]. k is a multiple of 64.
Value transposed_matmul(Graph& graph, Value x, Value weights, DType result);

/// The operands of a grouped GEMM, in which each *slot* of `group` rows has its own slab of weights. All are
/// results of pick(). A bias has a row for each slot.
struct Grouped {
  Value weights{};
  std::optional<Value> bias{};
  std::optional<Value> second{}, second_bias{};  // if it is gated
  Activation activation = Activation::kSilu;
  uint32_t group = kPanelRows;  // a panel, or else few enough rows for a skinny GEMM
};

/// x has the rows of all slots, or else just `group` rows, which they share. The node has the pick's
/// attributes.
Value grouped_matmul(Graph& graph, Value x, const Grouped& operands, DType result);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::Matmul& uop, Context& context);
}
