// A compute stream: one execution unit, or both together. Every warp runs the control µops for itself,
// so they cost no barrier. To a handler, this class is the context of isa/gpu_handler.cuh.
#pragma once

#include <cstdint>

#include "runtime/cuda/sequencer.cuh"
#include "runtime/cuda/tracer.cuh"

namespace headrace::gpu {

template <uint32_t kStreams, bool kTraced, class... Handlers>
class ComputeStream {
 public:
  static constexpr uint32_t kWarps = kComputeWarps / kStreams;
  static constexpr uint32_t kThreads = kWarps * kWarpSize;

  __device__ ComputeStream(const Core& core, uint32_t stream)
      : core_(core),
        stream_(stream),
        queues_(local_memory().queues.streams[stream]),
        watch_(core.launch, kFirstComputeUnit + stream),
        tracer_(core.launch, kFirstComputeUnit + stream, threadIdx.x % kThreads == kThreads - 1) {}

  __device__ __forceinline__ void run(const Uop* code, uint32_t size) {
    sequence(core_, code, size, registers_, watch_, *this);
  }

  // For the sequencer.

  __device__ __forceinline__ bool issue(uint32_t step, uint32_t pc, const Uop& uop) {
    // Otherwise every handler's per-lane addresses are lifted out of the interpreter's loop, and spilled.
    thread_ = ptx::opaque_thread_id();
    tracer_.issue(step, pc);
    const uint32_t first_entry = entry_;
#pragma unroll 1
    for (uint32_t i = 0; i < uop.recv; ++i) {
      await_entry();
      release_tile();
    }
    tracer_.ready();
    ((Handlers::handles(uop.opcode) && (Handlers::run(*this, uop.opcode, uop.compute), true)) || ...);

    // A warp that has stopped goes on to here, so that none is left alone at a handler's barrier.
    if (all_agree_to_stop(watch_.stopped())) return false;
    tokens_ += uop.send;
    if (uop.send != 0 && thread() == 0) queues_.tokens.raise_to(tokens_);
    tracer_.finish({.entries = entry_ - first_entry});
    return true;
  }

  __device__ static bool end_step(uint32_t /*step*/) { return true; }
  __device__ bool all_agree_to_stop(bool stop) const {
    return ptx::named_sync_any<kThreads>(barrier(), stop);
  }

  // For handlers.

  __device__ uint32_t thread() const { return thread_ % kThreads; }
  __device__ uint32_t warp() const { return thread() / kWarpSize; }
  __device__ uint32_t lane() const { return thread_ % kWarpSize; }
  __device__ void sync() const { ptx::named_sync<kThreads>(barrier() + kMaxStreams); }
  __device__ int32_t reg(uint32_t index) const { return registers_.get(index); }
  __device__ View view(Place place) const {
    return {core_.arena(place), place.pitch(), place.dtype() == DType::kBf16};
  }

  __device__ __forceinline__ Tile next_tile() {
    const uint32_t since = tracer_.now();
    await_entry();
    tracer_.stalled(since);
    return {slot_memory() + queues_.slot_offsets[entry_ % kQueueEntries]};
  }

  __device__ __forceinline__ void release_tile() {
    __syncwarp();
    if (lane_id() == 0 && !watch_.stopped()) queues_.released[entry_].arrive();
    entry_ += 1;
  }

 private:
  __device__ uint32_t barrier() const { return 1 + stream_; }  // 0 is the whole block's

  __device__ __forceinline__ void await_entry() { watch_.until(Obstacle::kOperand, queues_.landed, entry_); }

  const Core& core_;
  uint32_t stream_;
  StreamQueues& queues_;
  Watch watch_;
  Tracer<kTraced> tracer_;
  WarpRegisters registers_;
  uint32_t thread_ = 0, entry_ = 0, tokens_ = 0;
};

}  // namespace headrace::gpu
