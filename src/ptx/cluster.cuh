// What the blocks of a cluster do together. A block must not exit while another can still write to it.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/barrier.cuh"

namespace headrace::ptx {

__device__ __forceinline__ uint32_t cluster_rank() { return cuda::ptx::get_sreg_cluster_ctarank(); }

/// For whole warps. Waits until every thread of the cluster has called it or exited, and acquires from them.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// A relaxed store to the word at the same address in the shared memory of another block.
__device__ __forceinline__ void store_to_block(uint32_t rank, uint32_t& to, uint32_t word) {
  asm volatile(
      "{ .reg .u32 far; mapa.shared::cluster.u32 far, %0, %1;"
      " st.relaxed.cluster.shared::cluster.u32 [far], %2; }" ::"r"(shared_address(&to)),
      "r"(rank), "r"(word)
      : "memory");
}

/// Reads such a word.
__device__ __forceinline__ uint32_t load_from_cluster(const uint32_t& from) {
  uint32_t word = 0;
  asm volatile("ld.relaxed.cluster.shared::cta.u32 %0, [%1];"
               : "=r"(word)
               : "r"(shared_address(&from))
               : "memory");
  return word;
}

}  // namespace headrace::ptx
