#include "runtime/cpu/read_ceiling.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

namespace headrace::cpu {
namespace {

constexpr uint64_t kCacheLineBytes = 64;
constexpr uint64_t kRuns = 8;  // a CPU keeps more reads in flight for several sequential runs than for one
constexpr uint64_t kRunBytes = 64 << 10;
constexpr uint64_t kPieceBytes = kRuns * kRunBytes;
constexpr uint64_t kLeadBytes = 2048;

/// One word brings in its whole cache line, so the processor's arithmetic plays no part.
void read_piece(const std::byte* piece) {
  for (uint64_t at = 0; at < kRunBytes; at += kCacheLineBytes) {
    for (uint64_t run = 0; run < kRuns; ++run) {
      const std::byte* line = piece + run * kRunBytes + at;
      __builtin_prefetch(line + std::min(kLeadBytes, kRunBytes - at), 0, 2);
      [[maybe_unused]] const std::byte first = *static_cast<const volatile std::byte*>(line);
    }
  }
}

}  // namespace

double measure_read_rate(Heap& heap, Workers& workers) {
  constexpr uint64_t kWantedBytes = uint64_t{1} << 30;
  constexpr int kTrials = 5;
  const uint64_t pieces = std::max<uint64_t>(std::min(kWantedBytes, heap.free_bytes() / 2) / kPieceBytes, 1);
  const Allocation memory(heap, pieces * kPieceBytes);

  const auto seconds_for = [&](void (*visit)(std::byte*)) {
    std::atomic<uint64_t> next = 0;
    const auto start = std::chrono::steady_clock::now();
    workers.parallel_for([&](uint32_t /*thread*/) {
      for (uint64_t piece = next++; piece < pieces; piece = next++) {
        visit(memory.data() + piece * kPieceBytes);
      }
    });
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };

  workers.drain();
  seconds_for(
      [](std::byte* piece) { std::memset(piece, 1, kPieceBytes); });  // untouched pages share one frame
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    best = std::max(
        best, static_cast<double>(memory.bytes()) / seconds_for([](std::byte* piece) { read_piece(piece); }));
  }
  return best;
}

}  // namespace headrace::cpu
