#pragma once

#include <cstdint>

#include "isa/address.h"
#include "ops/attention_rows/gpu_softmax.cuh"
#include "ops/attention_rows/op.h"
#include "ptx/pairs.cuh"

namespace headrace::ops {

/// One head's attention for a warp's queries, which stay in registers. The softmax of each block of keys
/// runs while the tensor cores add the values of the block before, as in "FlashAttention-3: Fast and Accurate
/// Attention with Asynchrony and Low-precision".
template <uint32_t kHead, class Context>
class RowAttention {
 public:
  __device__ __forceinline__ RowAttention(Context& context, const AttentionRows& uop)
      : context_(context),
        has_fp8_pages_(uop.fp8),
        softmax_(static_cast<int32_t>(uop.row + context.warp() * kWarpRows),
                 uop.window == 0 ? INT32_MAX : static_cast<int32_t>(uop.window), uop.scale, context.lane()) {
    context.await_tiles(0, kPanels);
#pragma unroll
    for (uint32_t i = 0; i < kSteps; ++i) {
      const WarpPanel<DType::kBf16> own(context.tile(i / kLineSteps), context.warp(), context.lane());
      queries_[i] = own.fragments(i % kLineSteps);
    }
    context.release_tiles(kPanels);
  }

  /// Takes in the keys of `range`, from `tiles` tiles whose first key is `start`.
  template <bool kPaged>
  __device__ __forceinline__ void sweep(int32_t start, KeyRange range, uint32_t tiles) {
    if (tiles == 0) return;
    Block<kPaged> current = take<kPaged>(0, tiles, start, range);
    start_scores(current);
    await<0>(softmax_.scores);
    softmax_.weigh(start, range);
    softmax_.advance();
#pragma unroll 1
    for (; tiles > Block<kPaged>::kTiles; tiles -= Block<kPaged>::kTiles) {
      start += kBlockKeys;
      const Block<kPaged> next =
          take<kPaged>(Block<kPaged>::kTiles, tiles - Block<kPaged>::kTiles, start, range);
      start_scores(next);
      start_sums(current);
      await<1>(softmax_.scores);
      softmax_.weigh(start, range);
      ptx::pin(softmax_.scores);
      await<0>(softmax_.sums);
      context_.release_tiles(Block<kPaged>::kTiles);
      softmax_.advance();
      current = next;
    }
    start_sums(current);
    await<0>(softmax_.sums);
    context_.release_tiles(tiles);
  }

  /// The first `outside` rows are before the segment.
  __device__ __forceinline__ void finish(uint32_t outside, uint32_t singles) {
    softmax_.finish();
    if (outside != 0 || singles != 0) take_singles(outside, singles);
    walk_panels<true, DType::kBf16>(context_, softmax_.sums, kHead);
  }

 private:
  static constexpr uint32_t kSteps = kHead / 16, kLineSteps = kLineBytes / kStepBytes;
  static constexpr uint32_t kPanels = kSteps / kLineSteps;

  /// Overwrites the sums of the first `outside` rows, which may be NaN.
  __device__ __forceinline__ void take_singles(uint32_t outside, uint32_t singles) {
    const uint32_t top_row = context_.warp() * kWarpRows + context_.lane() / 4;
    if (singles != 0) context_.await_tiles(0, kPanels);
#pragma unroll
    for (uint32_t i = 0; i < kSteps; ++i) {
      const WarpPanel<DType::kBf16> own(context_.tile(i / kLineSteps), context_.warp(), context_.lane());
      const ptx::Fragments pairs = singles != 0 ? own.fragments(i % kLineSteps) : ptx::Fragments{};
#pragma unroll
      for (uint32_t pair = 0; pair < 4; ++pair) {
        const uint32_t row = top_row + pair % 2 * 8;
        const float2 single = ptx::unpack(row < singles ? pairs.at[pair] : 0);
        float* const sums = &softmax_.sums[8 * i + 2 * pair];
        sums[0] = row < outside ? single.x : sums[0];
        sums[1] = row < outside ? single.y : sums[1];
      }
    }
    if (singles != 0) context_.release_tiles(kPanels);
  }

  /// A block is a tile of keys and one of values, or else one or two pages, each a *part* with both.
  template <bool kPaged>
  struct Block {
    static constexpr uint32_t kKeys = kPaged ? attention_tile(kHead).rows : kBlockKeys;  // of a part
    static constexpr uint32_t kParts = kBlockKeys / kKeys, kTiles = kPaged ? kParts : 2;
    static constexpr uint32_t kLineStride = kKeys * kLineBytes, kValuesAt = kPaged ? kTileBytes / 2 : 0;

    ptx::Lines keys[kParts], values[kParts];
  };

  /// Four neighbouring threads turn a row of an fp8 page into bf16, or into zeros unless it `is_seen`. It is
  /// done in place, since the row's new lines overlap only its own old ones.
  __device__ __forceinline__ void widen_row(const Tile& page, uint32_t number, bool is_seen) const {
    constexpr uint32_t kOwnGranules = kHead / 32;
    const Row row = page.row(number, attention_tile(kHead).rows);
    const auto at = [&](uint32_t granule) {
      return reinterpret_cast<uint4*>(page.data + (row.granule(granule) - page.data));
    };
    // Odd rows start in the other half of a line, and so in other banks.
    const uint32_t own = context_.thread() % 8;
    uint4 codes[kOwnGranules];
#pragma unroll
    for (uint32_t i = 0; i < kOwnGranules; ++i) codes[i] = is_seen ? *at(4 * i ^ own) : uint4{};
    __syncwarp();
    const auto widened = [](uint32_t low, uint32_t high) {
      const float4 a = ptx::unpack_fp8(low), b = ptx::unpack_fp8(high);
      return uint4{ptx::pack(a.x, a.y), ptx::pack(a.z, a.w), ptx::pack(b.x, b.y), ptx::pack(b.z, b.w)};
    };
#pragma unroll
    for (uint32_t i = 0; i < kOwnGranules; ++i) {
      *at(2 * (4 * i ^ own)) = widened(codes[i].x, codes[i].y);
      *at(2 * (4 * i ^ own) + 1) = widened(codes[i].z, codes[i].w);
    }
  }

  /// The block of the tiles from `first` on, of which there are `left`. If it lacks its second page, the
  /// first stands in for that, with weights of zero.
  template <bool kPaged>
  __device__ __forceinline__ Block<kPaged> take(uint32_t first, uint32_t left, int32_t start,
                                                KeyRange range) {
    using Own = Block<kPaged>;
    const uint32_t tiles = min(left, Own::kTiles);
    const auto values_of = [&](uint32_t part) {
      return context_.tile(first + (kPaged ? min(part, tiles - 1) : 1)).data + Own::kValuesAt;
    };
    context_.await_tiles(first, tiles);
    if (kPaged && has_fp8_pages_) {
      const uint32_t row = context_.thread() / 4, part = row / Own::kKeys;
      const int32_t key = start + static_cast<int32_t>(row);
      if (part < tiles)
        widen_row(context_.tile(first + part), row % Own::kKeys, key >= range.first && key < range.last);
      publish_tiles(context_);
    } else if (start < range.first || start + static_cast<int32_t>(kBlockKeys) > range.last) {
      // Even a weight of zero would let a NaN through.
      const uint32_t row = context_.thread() / 4, part = row / Own::kKeys;
      const int32_t key = start + static_cast<int32_t>(row);
      auto* const own =
          reinterpret_cast<uint4*>(values_of(part) + row % Own::kKeys * kLineBytes) + context_.thread() % 4;
      if (part < tiles && (key < range.first || key >= range.last)) {
#pragma unroll
        for (uint32_t i = 0; i < kHead / 32; ++i)
          own[i / 2 * Own::kLineStride / kGranuleBytes + i % 2 * 4] = {};
      }
      __syncwarp();
      publish_tiles(context_);
    }
    Own block;
#pragma unroll
    for (uint32_t part = 0; part < Own::kParts; ++part) {
      block.keys[part] = ptx::Lines(context_.tile(first + min(part, tiles - 1)).data);
      block.values[part] = ptx::Lines(values_of(part));
    }
    return block;
  }

  template <bool kPaged>
  __device__ __forceinline__ void start_scores(const Block<kPaged>& block) {
    using Own = Block<kPaged>;
    ptx::begin_products();
#pragma unroll
    for (uint32_t i = 0; i < kSteps; ++i) {
#pragma unroll
      for (uint32_t part = 0; part < Own::kParts; ++part) {
        float* const scores = &softmax_.scores[part * Own::kKeys / 2];
        const uint64_t keys = block.keys[part]
                                  .after(i / kLineSteps * Own::kLineStride + i % kLineSteps * kStepBytes)
                                  .descriptor();
        if (i == 0) {
          ptx::set_to_product<Own::kKeys>(scores, queries_[i], keys);
        } else {
          ptx::multiply<Own::kKeys, 0>(scores, queries_[i], keys);
        }
      }
    }
    ptx::commit_products();
  }

  template <bool kPaged>
  __device__ __forceinline__ void start_sums(const Block<kPaged>& block) {
    using Own = Block<kPaged>;
    ptx::begin_products();
#pragma unroll
    for (uint32_t key = 0; key < kBlockKeys; key += 16) {
      const ptx::Lines values = block.values[key / Own::kKeys].after(key % Own::kKeys * kLineBytes);
      ptx::multiply<kHead, 1>(softmax_.sums, softmax_.weights[key / 16], values.descriptor(Own::kLineStride));
    }
    ptx::commit_products();
  }

  template <uint32_t kLeft, uint32_t kCount>
  __device__ __forceinline__ static void await(float (&sums)[kCount]) {
    ptx::await_products<kLeft>();
    ptx::pin(sums);
  }

  Context& context_;
  bool has_fp8_pages_;
  ptx::Fragments queries_[kSteps];
  RowSoftmax<kHead> softmax_;
};

struct AttentionRows::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const AttentionRows& uop) {
    if (uop.head == 64) {
      attend<64>(context, uop);
    } else {
      attend<128>(context, uop);
    }
  }

 private:
  template <uint32_t kHead, class Context>
  __device__ __forceinline__ static void attend(Context& context, const AttentionRows& uop) {
    constexpr uint32_t kPageRows = attention_tile(kHead).rows;
    const int32_t first = max(context.reg(uop.first), 0), last = max(context.reg(uop.last), 0);
    const PageRange pages = pages_of(first, last, kPageRows);
    const auto end = static_cast<int32_t>(uop.row + uop.rows);
    const auto start =
        static_cast<int32_t>(min(static_cast<uint32_t>(context.reg(uop.start)), uop.row + uop.rows));

    RowAttention<kHead, Context> attention(context, uop);
    attention.template sweep<true>(static_cast<int32_t>(pages.first * kPageRows) - last + start,
                                   {first - last + start, start}, pages.count);
    const PageRange blocks = uop.fresh_blocks(context.reg(uop.skip));
    attention.template sweep<false>(static_cast<int32_t>(blocks.first * kBlockKeys), {start, end},
                                    2 * blocks.count);
    attention.finish(max(static_cast<uint32_t>(start), uop.row) - uop.row, uop.singles);
  }
};

}  // namespace headrace::ops
