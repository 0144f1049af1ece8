#pragma once

#include "isa/operator_gpu.cuh"
#include "ops/attention/gpu.cuh"
#include "ops/attention_rows/gpu.cuh"
#include "ops/deal/gpu.cuh"
#include "ops/elementwise/gpu.cuh"
#include "ops/experts/gpu.cuh"
#include "ops/general/operators.h"
#include "ops/low_rank/gpu.cuh"
#include "ops/matmul/gpu.cuh"
#include "ops/matvec/gpu.cuh"
#include "ops/merge/gpu.cuh"
#include "ops/rms_norm/gpu.cuh"
#include "ops/rope/gpu.cuh"
#include "ops/sample/gpu.cuh"
#include "ops/softmax/gpu.cuh"

namespace headrace::ops {

/// For the built-in registered operators, and some from outside.
template <class... Others>
using ApplyHandler = op::ApplyHandler<Others..., HEADRACE_GENERAL_OPERATORS>;

/// The handlers that decoding needs. A benchmark may bring its own for products.
template <class Products = MatvecHandler>
using DecodeHandlers = HandlerSet<Products, ElementwiseHandler, RmsNormHandler, RopeHandler, AttentionHandler,
                                  MergeHandler, SampleHandler, ExpandHandler, ShrinkHandler, RouteHandler,
                                  WeighHandler, SoftmaxHandler, ApplyHandler<>>;

/// Those of a wide program, after the ones for the tensor cores.
template <class Apply, class... TensorCores>
using HandlersBeside =
    HandlerSet<TensorCores..., MatvecHandler, TallElementwiseHandler, RmsNormHandler, TallRopeHandler,
               AttentionHandler, MergeHandler, SampleHandler, ExpandHandler, ShrinkHandler, RouteHandler,
               WeighHandler, SoftmaxHandler, ChooseHandler, DealHandler, CombineHandler, Apply>;

template <class... Others>
using WideHandlersWith = HandlersBeside<ApplyHandler<Others...>, MatmulHandler, AttentionRowsHandler>;
using WideHandlers = WideHandlersWith<>;

struct SplitHandlers : HandlersBeside<ApplyHandler<>, MatmulHandler> {
  using OnVectorStream =
      HandlerSet<TallElementwiseHandler, RmsNormHandler, TallRopeHandler, MergeHandler, RouteHandler,
                 WeighHandler, SoftmaxHandler, ChooseHandler, CombineHandler, ApplyHandler<>>;
};

}  // namespace headrace::ops
