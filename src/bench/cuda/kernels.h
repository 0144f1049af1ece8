#pragma once

#include <cstdint>

namespace headrace::bench {

/// In the hand-fused kernel, the field `select` of a matvec says what it does with its sums.
enum Epilogue : uint8_t {
  kPlain,
  kAddTo,   // adds `b`
  kRotate,  // RoPE at the position `b` and frequencies `c`; `first` is the phase and `last` the head, over 8
  kGate,    // takes the tiles of two products, with `b` as the second's scratch, and gives their SwiGLU
};

const void* hand_fused_kernel();
const void* single_loop_kernel();

}  // namespace headrace::bench
