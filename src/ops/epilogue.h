// A small µop takes a GPU far longer to dispatch than to compute. So runtime/cuda/fusion.h has some handlers
// do the µops after their own too. A program shows none of this. The runs of µops that it leaves are
//
//   matvec, Epilogue
//   matvec, Epilogue, anything                 the matvec is done twice, and the Epilogue is of the second
//   rms_norm, Epilogue
//   rms_norm, Epilogue, rms_norm, Epilogue     neither pair touches what the other writes
#pragma once

#include <cstdint>

#include "isa/uop.h"

namespace headrace::ops {

/// What becomes of a result while it is still in registers.
struct Epilogue {
  enum Kind : uint32_t {  // NOLINT(performance-enum-size): a handler reads whole words
    kNone,
    kAdd,     // adds `other`
    kSwiglu,  // `other` is the gate
    kRope,    // of adjacent pairs; `other` has the positions
  };

  Kind kind = kNone;
  Place result, out, other, frequencies;
  uint32_t activation = 0;
  uint32_t head = 0, phase = 0;  // the head is a power of two
};

/// A compute µop has no use for Uop::stream. Once it is loaded, that says how many more are in its run.
HEADRACE_PORTABLE uint32_t count_fused(const Uop& uop) { return uop.stream; }

}  // namespace headrace::ops
