// Matrix instructions of a warpgroup (wgmma). They run asynchronously: neither their sums nor their
// operands may be touched until a wait has covered them. Like copies, they read in the async proxy.
//
// The sums are [64, n]. Warp w has rows 16w to 16w + 15, and of those a lane has, for each 8 columns, four
// floats that are laid out as in ptx::mma.
#pragma once

#include <cstdint>

#include "ptx/barrier.cuh"
#include "ptx/matrix.cuh"
#include "ptx/warp.cuh"

namespace headrace::ptx {

/// A matrix in shared memory, as lines of 128 swizzled bytes that lie end to end.
class Lines {
 public:
  Lines() = default;
  /// The high bits of an address say which block of a cluster it is in.
  __device__ explicit Lines(const void* first) : start_(shared_address(first) % (1 << 18) / 16) {}

  /// The same in every lane, which the compiler then knows, and so forms descriptors in uniform registers.
  __device__ Lines uniform() const {
    Lines same;
    same.start_ = from_lane(0, start_);
    return same;
  }

  __device__ Lines after(uint32_t bytes) const {
    Lines later;
    later.start_ = start_ + bytes / 16;
    return later;
  }

  /// A transposed matrix of over 64 columns has its next 64 that many bytes on.
  __device__ uint64_t descriptor(uint32_t across_bytes = 0) const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightLines = uint64_t{1024 / 16} << 32;
    return kSwizzled | kEightLines | (start_ + (across_bytes / 16 << 16));
  }

 private:
  uint32_t start_ = 0;  // in granules
};

/// Comes before a batch of wgmma instructions, and after the writes to their registers.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kLeft` of the latest batches are still running.
template <uint32_t kLeft>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
}

/// The compiler does not know that a wait guards the sums. This keeps it from moving their uses across one.
template <uint32_t kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
  // By index, since nvcc may not unroll a long range.
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

/// Likewise, keeps the arithmetic that makes an operand ahead of begin_products().
__device__ __forceinline__ void pin(Fragments& operand) {
#pragma unroll
  for (uint32_t& word : operand.at) asm volatile("" : "+r"(word)::"memory");
}

// clang-format off
#define HEADRACE_SUMS_4(use, i) use(sums[i]), use(sums[(i) + 1]), use(sums[(i) + 2]), use(sums[(i) + 3])
#define HEADRACE_SUMS_8(use, i) HEADRACE_SUMS_4(use, i), HEADRACE_SUMS_4(use, (i) + 4)
#define HEADRACE_SUMS_16(use, i) HEADRACE_SUMS_8(use, i), HEADRACE_SUMS_8(use, (i) + 8)
#define HEADRACE_SUMS_32(use, i) HEADRACE_SUMS_16(use, i), HEADRACE_SUMS_16(use, (i) + 16)
#define HEADRACE_SUMS_64(use, i) HEADRACE_SUMS_32(use, i), HEADRACE_SUMS_32(use, (i) + 32)
#define HEADRACE_LIST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define HEADRACE_LIST_32 HEADRACE_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define HEADRACE_LIST_64 HEADRACE_LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define HEADRACE_FACTORS "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b)

// NOLINTBEGIN(readability-non-const-parameter): the assembly writes the sums

/// sums [64, 128] += a [64, k] times the transpose of b [128, k], where k is 32 bytes of bf16 or of tf32.
/// `b` is a descriptor, and with `kTransposed` that of bf16 [k, 128].
template <bool kTf32, int kTransposed>
__device__ __forceinline__ void multiply(float* sums, Lines a, uint64_t b) {
  if constexpr (kTf32) {  // NOLINT(bugprone-branch-clone): the assembly differs
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32 {" HEADRACE_LIST_64 "}, %64, %65, 1, 1, 1;"
                 : HEADRACE_SUMS_64("+f", 0) : "l"(a.descriptor()), "l"(b));
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" HEADRACE_LIST_64 "}, %64, %65, 1, 1, 1, 0, %66;"
                 : HEADRACE_SUMS_64("+f", 0) : "l"(a.descriptor()), "l"(b), "n"(kTransposed));
  }
}

/// Likewise in bf16, for a in registers and sums [64, kCols]. `b` is the descriptor
/// of [kCols, 16], or with `kTransposed` of [16, kCols].
template <uint32_t kCols, int kTransposed>
__device__ __forceinline__ void multiply(float* sums, const Fragments& a, uint64_t b) {
  if constexpr (kCols == 32) {  // NOLINT(bugprone-branch-clone): the assembly differs
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" HEADRACE_LIST_16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, %21;"
                 : HEADRACE_SUMS_16("+f", 0) : HEADRACE_FACTORS, "n"(kTransposed));
  } else if constexpr (kCols == 64) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" HEADRACE_LIST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, %37;"
                 : HEADRACE_SUMS_32("+f", 0) : HEADRACE_FACTORS, "n"(kTransposed));
  } else {
    static_assert(kCols == 128);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" HEADRACE_LIST_64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, %69;"
                 : HEADRACE_SUMS_64("+f", 0) : HEADRACE_FACTORS, "n"(kTransposed));
  }
}

/// Likewise, in place of what the sums held.
template <uint32_t kCols>
__device__ __forceinline__ void set_to_product(float* sums, const Fragments& a, uint64_t b) {
  if constexpr (kCols == 32) {  // NOLINT(bugprone-branch-clone): the assembly differs
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" HEADRACE_LIST_16 "}, {%16,%17,%18,%19}, %20, 0, 1, 1, 0;"
                 : HEADRACE_SUMS_16("=f", 0) : HEADRACE_FACTORS);
  } else {
    static_assert(kCols == 64);
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" HEADRACE_LIST_32 "}, {%32,%33,%34,%35}, %36, 0, 1, 1, 0;"
                 : HEADRACE_SUMS_32("=f", 0) : HEADRACE_FACTORS);
  }
}
// clang-format on

// NOLINTEND(readability-non-const-parameter)

#undef HEADRACE_SUMS_4
#undef HEADRACE_SUMS_8
#undef HEADRACE_SUMS_16
#undef HEADRACE_SUMS_32
#undef HEADRACE_SUMS_64
#undef HEADRACE_LIST_16
#undef HEADRACE_LIST_32
#undef HEADRACE_LIST_64
#undef HEADRACE_FACTORS

}  // namespace headrace::ptx
