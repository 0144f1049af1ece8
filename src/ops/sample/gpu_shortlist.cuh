// The shortlist of rule.h. Each warp keeps its own, and they are joined at the end.
#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/sample/rule.h"

namespace headrace::ops {

template <class Context>
class GpuShortlist {
 public:
  /// Its uses follow one another.
  struct Room {
    union {
      alignas(16) uint32_t depths[Context::kThreads];
      Tie lists[Context::kWarps][kLongestShortlist];
      Tie joined[Context::kWarps * kLongestShortlist];
    };
    uint64_t of_warps[Context::kWarps];
  };

  __device__ GpuShortlist(Context& context, Room& room, uint32_t k)
      : context_(context), room_(room), k_(min(k, kLongestShortlist)) {}

  /// A depth that at least k tokens are within, from that of each thread's likeliest.
  __device__ __forceinline__ uint32_t bound(uint32_t own) {
    static_assert(kLongestShortlist <= Context::kThreads);
    room_.depths[context_.thread()] = own;
    context_.sync();
    uint32_t shallower = 0, deepest = 0;
#pragma unroll 16
    for (const uint32_t depth : room_.depths) shallower += depth < own ? 1 : 0;
    share(__reduce_max_sync(kAllLanes, shallower < k_ ? own : 0));
#pragma unroll
    for (const uint64_t depth : room_.of_warps) deepest = max(deepest, static_cast<uint32_t>(depth));
    return deepest;
  }

  /// For a whole warp.
  __device__ __forceinline__ void add(bool live, const Tie& own) {
#pragma unroll 1
    for (uint32_t lanes = ptx::ballot(live); lanes != 0; lanes &= lanes - 1) {
      const uint32_t lane = __ffs(static_cast<int>(lanes)) - 1;
      const uint32_t at = place_for(ptx::from_lane(lane, own.depth));
      if (context_.lane() == lane) {
        Tie& tie = room_.lists[context_.warp()][at];
        if (at == size_ || own.depth < tie.depth) tie = {.depth = own.depth};
        if (own.depth == tie.depth) tie.take(own);
      }
      __syncwarp();
      size_ = max(size_, at + 1);
    }
  }

  /// The best of a share of the tokens that the filters keep.
  __device__ __forceinline__ Candidate own_best(const SampleSettings& settings) {
    const uint32_t size = join();
    Tie own[kOwnTies];
    uint64_t before[kOwnTies] = {}, total = 0;
#pragma unroll
    for (uint32_t i = 0; i < kOwnTies; ++i) {
      const uint32_t at = i * Context::kThreads + context_.thread();
      if (at < size) {
        own[i] = room_.joined[at];
        if (weigh_shallower(own[i].depth, size, before[i]) >= k_) own[i] = {};
      }
      __syncwarp();
      total += own[i].mass();
    }
    share(across_lanes(total, [](uint64_t a, uint64_t b) { return a + b; }));
    total = 0;
#pragma unroll
    for (const uint64_t mass : room_.of_warps) total += mass;

    Candidate best;
#pragma unroll
    for (uint32_t i = 0; i < kOwnTies; ++i) {
      if (before[i] < mass_goal(total, settings.top_p) && own[i].depth <= settings.deepest_by_min_p())
        best.take(own[i].best);
    }
    return best;
  }

 private:
  static constexpr uint32_t kOwnTies = kLongestShortlist / kWarpSize;

  __device__ __forceinline__ void share(uint64_t of_warp) {
    context_.sync();
    if (context_.lane() == 0) room_.of_warps[context_.warp()] = of_warp;
    context_.sync();
  }

  /// In the warp's list: the tie of this depth, or else a free place, or else the deepest tie.
  __device__ __forceinline__ uint32_t place_for(uint32_t depth) const {
    constexpr uint32_t kSame = kDeepest + 1;
    uint32_t key = 0;
#pragma unroll 1
    for (uint32_t done = 0; done < size_; done += kWarpSize) {
      const uint32_t at = min(done + context_.lane(), size_ - 1),
                     other = room_.lists[context_.warp()][at].depth;
      key = max(key, (other == depth ? kSame : other) * kLongestShortlist + at);
    }
    __syncwarp();
    key = __reduce_max_sync(kAllLanes, key);
    return key / kLongestShortlist == kSame || size_ == k_ ? key % kLongestShortlist : size_;
  }

  /// Returns how many ties there are.
  __device__ __forceinline__ uint32_t join() {
    Tie own[kOwnTies];
#pragma unroll
    for (uint32_t i = 0; i < kOwnTies; ++i)
      own[i] = room_.lists[context_.warp()][i * kWarpSize + context_.lane()];
    share(size_);
    uint32_t start = 0, size = 0;
#pragma unroll
    for (uint32_t warp = 0; warp < Context::kWarps; ++warp) {
      start = warp == context_.warp() ? size : start;
      size += static_cast<uint32_t>(room_.of_warps[warp]);
    }
#pragma unroll
    for (uint32_t i = 0; i < kOwnTies; ++i) {
      const uint32_t at = i * kWarpSize + context_.lane();
      if (at < size_) room_.joined[start + at] = own[i];
    }
    context_.sync();
    return size;
  }

  /// Adds up the mass of the tokens above a depth, and returns their number.
  __device__ __forceinline__ uint32_t weigh_shallower(uint32_t depth, uint32_t size, uint64_t& mass) const {
    uint32_t count = 0;
#pragma unroll 4
    for (uint32_t at = 0; at < size; ++at) {
      Tie other = room_.joined[at];
      other.count = other.depth < depth ? other.count : 0;
      count += other.count;
      mass += other.mass();
    }
    return count;
  }

  Context& context_;
  Room& room_;
  uint32_t k_, size_ = 0;  // of the warp's list
};

}  // namespace headrace::ops
