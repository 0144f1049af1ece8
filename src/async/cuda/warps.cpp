#include "async/cuda/warps.h"

#include "isa/require.h"

namespace headrace::async::detail {

using gpu::check;

void* Warps::allocate(size_t bytes) { return owned_.emplace_back(card_, bytes, Residence::kDevice).get(); }

void Warps::zero(void* data, size_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, card_.stream()), "to fill memory");
}

void Warps::copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, card_.stream()), "to copy memory");
  card_.synchronize();
}

void Warps::run(const Plan& plan, Entry entry) {
  const uint32_t sms = card_.machine().cores, warps = ceil_div(plan.executors, sms);
  require(warps <= kMaxWarps, "`executors` is {}, but {} SMs take at most {}", plan.executors, sms,
          sms * kMaxWarps);
  const size_t bytes = warps * (size_t{plan.slots} * plan.slot_bytes + kExecutorBytes);
  const size_t limit = card_.properties().sharedMemPerBlockOptin;
  require(bytes <= limit,
          "an SM's {} executors and their slots need {} bytes of shared memory, and it has {}", warps, bytes,
          limit);

  const gpu::GuardedStream stream = card_.stream();
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(limit)),
        "to load the executors");
  // Tasks wait for each other, and only a cooperative launch promises that all blocks are resident together.
  void* argument = const_cast<Plan*>(&plan);
  check(cudaLaunchCooperativeKernel(entry, ceil_div(plan.executors, warps), warps * 32, &argument, bytes,
                                    stream),
        "to launch the executors");
}

std::unique_ptr<Backend> open_warps() {
  int ordinal = 0;
  const cudaError_t status = cudaGetDevice(&ordinal);
  require(status == cudaSuccess, "CUDA found no usable card: {}", cudaGetErrorString(status));
  return std::make_unique<Warps>(ordinal);
}

}  // namespace headrace::async::detail
