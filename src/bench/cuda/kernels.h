#pragma once

#include <cstdint>

#include "ops/matvec/op.h"

namespace headrace::bench {

/// The hand-fused kernel's reading of a matvec µop. The fields after `product` are zero in a compiled one.
struct FusedMatvec {
  enum Epilogue : uint8_t {
    kPlain,
    kAddTo,   // adds `other`
    kRotate,  // RoPE at the position `other`
    kGate,    // takes the tiles of two products, with `other` as the second's scratch, and gives their SwiGLU
  };

  ops::Matvec product;
  Place other, frequencies;
  Epilogue epilogue = kPlain;
  uint8_t phase = 0, head = 0;  // of RoPE, over 8
};
static_assert(sizeof(FusedMatvec) <= sizeof(Uop::compute));

const void* hand_fused_kernel();
const void* single_loop_kernel();

}  // namespace headrace::bench
