#include "engine/chunks.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

namespace headrace::llm {
namespace {

/// The time of a chunk, in units of one row's arithmetic.
double cost_of(const ChunkRule& rule, uint32_t rows) {
  // A row costs more in matvec than on the tensor cores, and every step also waits on its dependencies.
  const double arithmetic = rows == kChunkRows.front() ? 2.0 * rows : rows;
  return std::hypot(arithmetic, rule.free_rows) + rule.free_rows / 8;
}

}  // namespace

ChunkRule chunk_rule(const Costs& costs, const Machine& machine) {
  const double to_read = static_cast<double>(kTileBytes) * machine.cores / costs.memory_rate;
  const double to_multiply = dot(costs.of(Opcode::kMatmul), {0, 0, 1.5, 0, 1.5});  // with half a panel of x
  const double free_rows = std::min(kPanelRows * to_read / std::max(to_multiply, 1.0), 1e6);
  return {free_rows, std::max(std::bit_ceil(static_cast<uint32_t>(8 * free_rows)), 512U)};
}

std::vector<uint32_t> chunks_for(const ChunkRule& rule, uint32_t tokens, uint32_t room) {
  // Each size either takes all that is left, or takes the whole chunks and leaves the rest to the next.
  std::vector<uint32_t> whole, best;
  double spent = 0, least = 0;
  for (const uint32_t rows : std::views::reverse(kChunkRows)) {
    if (rows > rule.most_rows && rows != kChunkRows.front()) continue;
    const uint32_t count = ceil_div(tokens, rows);
    const double cost = spent + count * cost_of(rule, rows);
    if ((uint64_t{count} * rows <= room || rows == kChunkRows.front()) && (best.empty() || cost < least)) {
      best = whole;
      best.insert(best.end(), count, rows);
      least = cost;
    }
    const uint32_t full = tokens / rows;
    whole.insert(whole.end(), full, rows);
    spent += full * cost_of(rule, rows);
    tokens -= full * rows;
    room -= full * rows;
  }
  return best;
}

}  // namespace headrace::llm
