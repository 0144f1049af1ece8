// Widening a warp's shares of packed atoms into the 16-row operand of `mma` and `wgmma`.
#pragma once

#include <cstdint>

#include "formats/atoms.h"
#include "isa/gpu_handler.cuh"

namespace headrace::ops {

using formats::kHasEscapes, formats::LanePairs;

/// A slot holds a packed tile's atoms by columns: the first of each band, then the second of each, and so on.
template <class Atom>
__device__ __forceinline__ const Atom* atoms_of(const Tile& tile) {
  return reinterpret_cast<const Atom*>(tile.data);
}

/// Escapes are rare, so one branch serves all the atoms.
template <class Atom, uint32_t kCount>
__device__ __forceinline__ void widen(const typename Atom::Share (&shares)[kCount], uint32_t term,
                                      uint32_t lane, LanePairs (&pairs)[kCount]) {
  if constexpr (kHasEscapes<Atom>) {
    uint64_t left[kCount];
    formats::Words<4> high_bytes[kCount];
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i)
      left[i] = shares[i].escapes, high_bytes[i] = Atom::high_bytes(shares[i]);
    const auto are_done = [&] {
      uint32_t any = 0;
#pragma unroll
      for (const uint64_t own : left) any |= static_cast<uint32_t>(own);
      return ptx::all(any == 0);
    };
#pragma unroll 1
    while (!are_done()) {
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i) {
        Atom::patch(left[i], lane, high_bytes[i]);
        left[i] >>= 16;
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) pairs[i] = Atom::joined(shares[i], high_bytes[i]);
  } else {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) pairs[i] = Atom::widen(shares[i], term);
  }
}

/// The operand of two bands, from two of a line's eight fragments.
__device__ __forceinline__ ptx::Fragments operand_of(const LanePairs& top, const LanePairs& bottom,
                                                     uint32_t left, uint32_t right) {
  return {top.at[left], bottom.at[left], top.at[right], bottom.at[right]};
}

}  // namespace headrace::ops
