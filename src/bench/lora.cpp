#include "bench/lora.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <string>

#include "compiler/cache.h"
#include "engine/adapter_pool.h"
#include "engine/target.h"
#include "isa/require.h"

namespace headrace::bench {
namespace {

constexpr uint32_t kAdaptedContext = 128;

/// Each projection, and the one from whose result its input comes.
constexpr std::pair<std::string_view, std::string_view> kInputs[] = {
    {"q", "down"}, {"k", "down"}, {"v", "down"}, {"o", "q"}, {"gate", "o"}, {"up", "o"}, {"down", "gate"}};

uint32_t batch_of(const Mix& mix) { return std::reduce(mix.rows.begin(), mix.rows.end()); }
uint32_t pages_of(const Mix& mix) { return ceil_div(mix.rank, llm::kPageRanks); }

/// The bank has room for an adapter in each row.
llm::Adaptation adaptation_of(const llm::Config& config, const Mix& mix) {
  const uint32_t ranks = pages_of(mix) * llm::kPageRanks;
  llm::BankShape bank = llm::Bank::shape_for({}, {.ranks = std::bit_ceil(batch_of(mix) * ranks)});
  for (const llm::Weight& weight : llm::weights_of(config)) {
    if (weight.is_projection()) bank.weights.insert(weight.name);
  }
  const auto users = static_cast<uint32_t>(mix.is_fixed ? batch_of(mix) : mix.rows.size());
  return {bank, llm::listed_for(users * ranks, bank), !mix.is_fixed};
}

void add_tables(const Mix& mix, uint32_t listed, Tables& tables) {
  std::vector<int32_t> pages(size_t{batch_of(mix)} * pages_of(mix));
  std::iota(pages.begin(), pages.end(), 0);
  const auto pages_at = [&](size_t number) {
    return std::span<const int32_t>(pages).subspan(number * pages_of(mix), pages_of(mix));
  };
  std::vector<std::span<const int32_t>> rows, as_if_apart;
  for (size_t adapter = 0; adapter < mix.rows.size(); ++adapter)
    rows.insert(rows.end(), mix.rows[adapter], pages_at(adapter));
  while (as_if_apart.size() < rows.size()) as_if_apart.push_back(pages_at(as_if_apart.size()));

  llm::RankTables composed = llm::compose(mix.is_fixed ? as_if_apart : rows, listed, false);
  for (size_t i = 0; mix.is_fixed && i < pages.size(); ++i)
    composed.list[i] = rows[i / pages_of(mix)][i % pages_of(mix)];
  tables[llm::tensors::kShrinkPages] = composed.shrink_pages();
  tables[llm::tensors::kExpandPages] = composed.list;
  tables[llm::tensors::kLiveRanks] = {composed.live};
  for (const float bit : composed.mask)
    tables[llm::tensors::kRankMask].push_back(std::bit_cast<int32_t>(bit));
}

/// Each projection's result in the layer before stands in for its base product.
Workload adapters_alone(const llm::Config& config, const Mix& mix) {
  const llm::Adaptation adaptation = adaptation_of(config, mix);
  const uint32_t batch = batch_of(mix);
  Workload work;
  Graph& graph = work.graph;
  const llm::LowRank low_rank(graph, adaptation, batch, batch);
  std::map<std::string, TensorId> factors;
  for (const llm::Weight& factor : llm::factors_of(config, adaptation.bank))
    factors[factor.name] = graph.tensor(factor.name, factor.layout);
  std::map<std::string, Value> results;
  for (const std::string& name : adaptation.bank.weights) {
    const uint32_t cols = graph[factors.at(llm::expand_of(name))].layout.cols;
    results[name] = graph.input(name + "_start", {.rows = batch, .cols = cols});
  }

  for (uint32_t layer = 0; layer < config.layers; ++layer) {
    for (const auto& [projection, input] : kInputs) {
      const std::string name = fmt::format("{}_weight", projection);
      const Value shrinks = graph.plane(factors.at(llm::shrink_of(name)), layer);
      const Value expands = graph.plane(factors.at(llm::expand_of(name)), layer);
      results[name] =
          low_rank.adapted(std::string(projection), results[name], results[fmt::format("{}_weight", input)],
                           shrinks, expands, DType::kBf16);
    }
  }
  for (const auto& [name, result] : results) graph.output(name + "_end", result);
  add_tables(mix, adaptation.listed, work.tables);
  return work;
}

std::vector<std::vector<uint32_t>> shares_of(uint32_t batch) {
  std::vector<uint32_t> halves;
  for (uint32_t rows = batch / 2; rows > 0; rows /= 2) halves.push_back(rows);
  halves.push_back(1);
  return {std::vector<uint32_t>(batch, 1), std::vector<uint32_t>(batch / 2, 2), halves, {batch - 1, 1}};
}

}  // namespace

Workload adapted_step(const llm::Config& config, const Mix& mix) {
  const llm::Adaptation adaptation = adaptation_of(config, mix);
  Workload work = decode_step(config, std::vector<uint32_t>(batch_of(mix), kAdaptedContext), {}, adaptation);
  add_tables(mix, adaptation.listed, work.tables);
  return work;
}

LoraBench bench_lora(Stopwatch& stopwatch, const llm::Config& config, uint32_t batch, uint32_t rank) {
  require(batch == 4 || batch == 8 || batch == 16, "batch is {}, but must be 4, 8 or 16", batch);
  require(rank >= 1 && rank <= llm::kMaxRanks / batch, "rank is {}, but at batch {} it must be from 1 to {}",
          rank, batch, llm::kMaxRanks / batch);
  require(config.experts.layers.empty(), "the model has experts, and so not every projection in every layer");
  const Device& device = stopwatch.device();
  const CompileOptions options = stopwatch.compile_options(llm::costs_of(device));
  // Or else the compiler may give the base products tasks of their own, beside the shrinks.
  CompileOptions in_turn = options;
  for (const auto& [projection, input] : kInputs)
    in_turn.pinned[fmt::format("{}_product", projection)].path = Path::kArena;
  const auto ms = [&](const Workload& work, const CompileOptions& own) {
    return 1e-6 * stopwatch.time(work, ProgramCache::of_user().compile(work.graph, device.machine(), own));
  };
  LoraBench bench{.base_step =
                      ms(decode_step(config, std::vector<uint32_t>(batch, kAdaptedContext)), options)};
  for (const std::vector<uint32_t>& rows : shares_of(batch)) {
    const Mix composed{rows, rank, false}, fixed{rows, rank, true};
    bench.mixes.push_back(
        {rows, ms(adapted_step(config, composed), options), ms(adapted_step(config, fixed), in_turn),
         ms(adapters_alone(config, composed), options), ms(adapters_alone(config, fixed), options)});
  }
  return bench;
}

}  // namespace headrace::bench
