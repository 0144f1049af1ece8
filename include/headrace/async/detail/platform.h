// All that differs between a warp and a thread. The compiler decides which: the two headers have the same
// names.
#pragma once

#ifdef __CUDACC__
#include "headrace/async/detail/warp.cuh"
#else
#include "headrace/async/detail/thread.h"
#endif
