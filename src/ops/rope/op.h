// The µop: in each run of `head` columns of x [rows, cols], rotates the pair (i, i + head / 2) by the
// float32 product of positions[row] and frequencies[i]. x and out are bf16 or f32, positions is i32
// [rows, 1] and frequencies is f32 [1, head / 2]. `head` is a multiple of 16 that divides `cols`.
//
// With `adjacent`, pair i is (2i, 2i + 1) instead. Then x may be any run of columns that starts and ends on a
// multiple of 8, and `phase` says how far into a head it starts.
#pragma once

#include "isa/operator.h"

namespace headrace::ops {

struct Rope {
  static constexpr Mnemonic kMnemonics[]{{.name = "rope"}};

  Place out, x, positions, frequencies;
  uint32_t rows = 0, cols = 0, head = 0, phase = 0;
  Flag adjacent;

  void fields(auto field) {
    HEADRACE_FIELDS(field, out, x, positions, frequencies, rows, cols, head, adjacent, phase);
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  struct Gpu;
};

enum class Pairs : uint8_t { kHalves, kAdjacent };

Value rope(Graph& graph, Value x, Value positions, Value frequencies, DType result,
           Pairs pairs = Pairs::kHalves);

}  // namespace headrace::ops

namespace headrace::cpu {
void run(const ops::Rope& uop, Context& context);
}
