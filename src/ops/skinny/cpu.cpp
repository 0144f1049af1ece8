#include <algorithm>
#include <new>

#include "isa/cpu_handler.h"
#include "ops/experts/op.h"
#include "ops/matmul/cpu_step.h"
#include "ops/skinny/op.h"

namespace headrace::cpu {
namespace {

struct Workspace {
  GemmStep step;
  Column sums[2][kPanelRows] = {};  // of each tile of weights
};
static_assert(sizeof(Workspace) <= kWorkspaceFloats * sizeof(float));

}  // namespace

Task run(const ops::Skinny& uop, Context& context) {
  auto& [step, sums] = *new (context.workspace()) Workspace{{uop.rows, DType::kBf16, uop.encoding}};
  const uint32_t top = std::min(uop.cols, uop.height);
  const uint32_t outputs[2] = {top, uop.gated ? top : uop.cols - top};
  if (uop.biased) {
    Matrix bias = co_await context.next_tile(ops::kBiasTile, DType::kBf16);
    add_bias(bias, uop.rows, top, sums[0]);
    if (uop.gated) bias = co_await context.next_tile(ops::kBiasTile, DType::kBf16);
    add_bias(bias.from(0, uop.gated ? 0 : top), uop.rows, outputs[1], sums[1]);
  }
  for (uint32_t left = uop.k / uop.width; left > 0; --left) {
    step.set_x(co_await context.next_tile(uop.x_tile(), DType::kBf16), uop.width);
    for (const uint32_t i : {0, 1}) {
      const Matrix tile = co_await context.next_tile(uop.weight_tile(), DType::kBf16, uop.encoding);
      if (uop.grouped && context.is_cut_short()) {
        left = 1;
      } else {
        step.multiply(tile, outputs[i], sums[i]);
      }
    }
  }
  if (uop.gated) activate_columns(uop.activation, sums[0], sums[1], uop.rows, top);
  const Matrix out = context.at(uop.out);
  from_columns(sums[0], uop.rows, top, out);
  if (!uop.gated) from_columns(sums[1], uop.rows, outputs[1], out.from(0, top));
}

}  // namespace headrace::cpu
