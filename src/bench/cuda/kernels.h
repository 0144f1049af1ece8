#pragma once

#include <cstdint>

namespace headrace::bench {

/// In the hand-fused kernel, the field `select` of a matvec says what it does with its sums. An epilogue has
/// only the fields that a matvec leaves free, and `c` is not one: it holds the width.
enum Epilogue : uint8_t {
  kPlain,
  kAddTo,   // adds `b`
  kRotate,  // RoPE at the position `b`, with the frequencies' place in `scalar`; `first` is the phase and
            // `last` the head, over 8
  kGate,    // takes the tiles of two products, with `b` as the second's scratch, and gives their SwiGLU
};

const void* hand_fused_kernel();
const void* single_loop_kernel();

}  // namespace headrace::bench
