// Programmatic dependent launch: a kernel may begin before the one ahead of it in its stream has ended.
#pragma once

namespace headrace::ptx {

/// Lets the next kernel's blocks take each SM as soon as it has room.
__device__ __forceinline__ void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Returns when the kernel ahead has ended, and its stores are visible.
__device__ __forceinline__ void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace headrace::ptx
