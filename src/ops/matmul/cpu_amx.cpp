#include "ops/matmul/cpu_amx.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

namespace headrace::cpu::amx {
namespace {

/// A tile is a square of words.
constexpr uint32_t kSide = 16;

struct alignas(64) TileConfig {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};
constexpr TileConfig kSquares;

bool request_tiles() {
  constexpr uint32_t kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

bool is_usable() {
  static const bool granted = request_tiles();
  return granted;
}

// Tiles 4 to 7 hold a square of factors, while the sums go through tiles 0 and 1, and the terms through 2 and
// 3. With as few terms as a step has, that is faster than to hold the sums.
[[gnu::target("amx-tile,amx-bf16")]] void add_products(Column* sums, uint32_t count, Factors factors,
                                                       const Column* terms, uint32_t term_count,
                                                       uint32_t rows, Lookahead& ahead) {
  std::atomic_signal_fence(std::memory_order_seq_cst);  // GCC does not know that loading a tile reads memory
  _tile_loadconfig(&kSquares);
  const uint32_t share = ceil_div(kSumsAtOnce, ceil_div(rows, kSide));  // of the rows to prefetch
  for (uint32_t i = 0; i < count; i += kSumsAtOnce) {
    for (uint32_t j = 0; j < term_count; j += 2 * kSide) {
      const std::byte *upper = factors.row(i) + j * sizeof(float), *lower = upper + kSide * factors.pitch;
      const bool is_square = j + kSide < term_count;
      _tile_loadd(4, upper, factors.pitch);
      _tile_loadd(6, lower, factors.pitch);
      if (is_square) {
        _tile_loadd(5, upper + kSide * sizeof(float), factors.pitch);
        _tile_loadd(7, lower + kSide * sizeof(float), factors.pitch);
      }
      for (uint32_t row = 0; row < rows; row += kSide) {
        float *const top = &sums[i].rows[row], *const bottom = &sums[i + kSide].rows[row];
        _tile_loadd(0, top, sizeof(Column));
        _tile_loadd(2, &terms[j].rows[row], sizeof(Column));
        _tile_dpbf16ps(0, 4, 2);
        _tile_loadd(1, bottom, sizeof(Column));
        _tile_dpbf16ps(1, 6, 2);
        if (is_square) {
          _tile_loadd(3, &terms[j + kSide].rows[row], sizeof(Column));
          _tile_dpbf16ps(0, 5, 3);
          _tile_dpbf16ps(1, 7, 3);
        }
        ahead.weights.prefetch(share);
        ahead.x.prefetch(share);
        _tile_stored(0, top, sizeof(Column));
        _tile_stored(1, bottom, sizeof(Column));
      }
    }
  }
  _tile_release();
}

}  // namespace headrace::cpu::amx
#endif
