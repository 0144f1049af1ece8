#include "engine/prefill.h"

#include <bit>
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
  const double to_multiply = dot(costs.of("matmul"), {0, 0, 1.5, 0, 1.5});  // with half a panel of x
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

Prefill::Prefill(Model& model, const std::optional<ChunkRule>& rule, bool traced, StepExtension extension)
    : model_(model),
      extension_(std::move(extension)),
      rule_(rule.value_or(chunk_rule(model.costs(), model.device().machine()))),
      traced_(traced) {
  rule_.most_rows = std::min(rule_.most_rows, most_chunk_rows(model.config()));
  if (model.device().machine().streams != 1) rule_.most_rows = 0;
}

uint32_t Prefill::shared_rows() const {
  // The smallest chunk whose arithmetic takes longer than reading the weights, so that little is wasted.
  return std::min(std::max(std::bit_ceil(static_cast<uint32_t>(1.5 * rule_.free_rows)), kChunkRows[1]),
                  most_rows());
}

void Prefill::load_all() {
  const uint32_t room = round_up(model_.capacity().context, model_.pages().page_rows());
  for (const uint32_t rows : kChunkRows) {
    if (rows <= std::min(most_rows(), room)) load(rows);
  }
}

bool Prefill::load(uint32_t rows) {
  if (runners_.contains(rows)) return true;
  try {
    runners_.try_emplace(rows, model_, StepShape{.new_tokens = rows}, extension_, traced_);
    return true;
  } catch (const InputError&) {
    if (rows == kChunkRows.front()) throw;
    rule_.most_rows = rows / 2;
    return false;
  }
}

void Prefill::run(Sequence& sequence, std::span<const int32_t> tokens) {
  const auto length = static_cast<uint32_t>(tokens.size());
  sequence.reserve(sequence.length() + length);
  plan(sequence, length);
  for (auto chunk = chunks_.begin(); chunk != chunks_.end();) {
    const auto steps = std::count(chunk, chunks_.end(), *chunk);
    const size_t count = std::min<size_t>(tokens.size(), steps * *chunk);
    run_chunks(sequence, tokens.first(count), *chunk);
    tokens = tokens.subspan(count);
    chunk += steps;
  }
}

void Prefill::plan(const Sequence& sequence, uint32_t tokens) {
  const uint32_t page_rows = model_.pages().page_rows();
  const size_t pages = std::min<size_t>(sequence.pages().size() + model_.pages().free_pages(),
                                        ceil_div(model_.capacity().context, page_rows));
  chunks_ = chunks_for(rule_, tokens, pages * page_rows - sequence.length());
  if (!std::ranges::all_of(chunks_, [&](uint32_t rows) { return load(rows); })) plan(sequence, tokens);
}

void Prefill::run_chunks(Sequence& sequence, std::span<const int32_t> tokens, uint32_t rows) {
  StepRunner& runner = runners_.at(rows);
  const uint32_t start = sequence.length(), steps = ceil_div<uint32_t>(tokens.size(), rows);
  // Padding rows come after the real ones, so causal attention hides them. Those of the smallest chunk write
  // to the null page. Those of a larger one write to positions that the sequence has yet to reach.
  const bool is_large = rows != kChunkRows.front();
  const auto placed = static_cast<uint32_t>(is_large ? size_t{steps} * rows : tokens.size());
  const uint32_t null_slot = PagePool::kNullPage * model_.pages().page_rows();
  sequence.reserve(start + placed);
  runner.write_sequences(std::array<const Sequence*, 1>{&sequence});

  const auto prepare = [&](uint32_t first, uint32_t count) {
    std::vector<int32_t> ids, positions, kv_slots;
    for (uint32_t i = first * rows; i < (first + count) * rows; ++i) {
      ids.push_back(i < tokens.size() ? tokens[i] : tokens.back());
      positions.push_back(static_cast<int32_t>(start + i));
      kv_slots.push_back(i < placed ? sequence.kv_slot(start + i)
                                    : static_cast<int32_t>(null_slot + i % rows));
    }
    runner.write(tensors::kTokens, ids);
    runner.write(tensors::kPositions, positions);
    runner.write(tensors::kKvSlots, kv_slots);
  };
  const auto collect = [&](uint32_t step) {
    for (size_t i = size_t{step} * rows; i < std::min(size_t{step + 1} * rows, tokens.size()); ++i)
      sequence.append(tokens[i]);
    return true;
  };
  runner.run({.steps = steps, .lockstep = is_large, .prepare = prepare, .collect = collect});
  if (placed > tokens.size()) sequence.unreserve();
}

}  // namespace headrace::llm
