#pragma once

#include "ops/attention/gpu.cuh"
#include "ops/attention_rows/gpu.cuh"
#include "ops/elementwise/gpu.cuh"
#include "ops/experts/gpu.cuh"
#include "ops/low_rank/gpu.cuh"
#include "ops/matmul/gpu.cuh"
#include "ops/matvec/gpu.cuh"
#include "ops/merge/gpu.cuh"
#include "ops/rms_norm/gpu.cuh"
#include "ops/rope/gpu.cuh"
#include "ops/sample/gpu.cuh"

namespace headrace::ops {

/// The handlers that decoding needs. A benchmark may bring its own for products.
template <class Products = MatvecHandler>
using DecodeHandlers =
    HandlerSet<Products, ElementwiseHandler, RmsNormHandler, RopeHandler, AttentionHandler, MergeHandler,
               SampleHandler, ExpandHandler, ShrinkHandler, RouteHandler, WeighHandler>;

/// Those of a wide program.
using WideHandlers = HandlerSet<MatmulHandler, AttentionRowsHandler, MatvecHandler, TallElementwiseHandler,
                                RmsNormHandler, TallRopeHandler, AttentionHandler, MergeHandler,
                                SampleHandler, ExpandHandler, ShrinkHandler, RouteHandler, WeighHandler>;

}  // namespace headrace::ops
