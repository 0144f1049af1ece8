// Moving registers between warpgroups. Every warp of a warpgroup must run the same instruction.
#pragma once

#include <cstdint>

namespace headrace::ptx {

template <uint32_t kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Waits until other warpgroups have given up enough.
template <uint32_t kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace headrace::ptx
