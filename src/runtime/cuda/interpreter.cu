// The interpreter with the handlers that decoding needs.
#include "runtime/cuda/interpreter.cuh"

#include "ops/attention/gpu.cuh"
#include "ops/elementwise/gpu.cuh"
#include "ops/matvec/gpu.cuh"
#include "ops/rms_norm/gpu.cuh"
#include "ops/rope/gpu.cuh"
#include "ops/sample/gpu.cuh"

namespace headrace::gpu {
namespace {

template <uint32_t kStreams>
const void* kernel() {
  return reinterpret_cast<const void*>(
      &interpret<kStreams, ops::MatvecHandler, ops::ElementwiseHandler, ops::RmsNormHandler, ops::RopeHandler,
                 ops::AttentionHandler, ops::SampleHandler>);
}

}  // namespace

const void* interpreter_kernel(uint32_t streams) { return streams == 1 ? kernel<1>() : kernel<2>(); }

}  // namespace headrace::gpu
