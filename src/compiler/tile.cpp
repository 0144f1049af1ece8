#include "compiler/tile.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

#include "compiler/lower.h"
#include "isa/require.h"

namespace headrace::compiler {
namespace {

/// A root as bands of rows, each cut into the same number of strips.
struct Share {
  Value root{};
  Grain grain;
  uint32_t bands = 0;
  uint32_t grains = 0;  // across a band
  uint32_t strips = 1;
  bool is_settled = false;
  bool is_early = false;  // another root of its stage takes it late

  uint32_t strip_grains() const { return ceil_div(grains, strips); }
  uint64_t strip_bytes() const { return strip_grains() * grain.bytes; }
};

/// With two streams, a core's loads are merged by their stages, and so no root may need another of its own.
std::vector<std::vector<Share>> find_stages(const Graph& graph, const Homes& homes, const Machine& machine) {
  PerNode<uint32_t> ready(graph);  // the first stage that may use a node
  std::vector<std::vector<Share>> stages;
  for (uint32_t number = 0; number < graph.nodes().size(); ++number) {
    const Value value{number};
    const Node& node = graph[value];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Value input = node.inputs[i];
      const bool is_beside =
          node.op->reach(i) == Reach::kLate && homes[input].where == Where::kGlobal && machine.streams == 1;
      if (is_beside) std::ranges::find(stages[ready[input] - 1], input, &Share::root)->is_early = true;
      ready[value] = std::max(ready[value], ready[input] - (is_beside ? 1 : 0));
    }
    if (homes[value].where != Where::kGlobal) continue;
    const uint32_t stage = ready[value]++;
    if (stage == stages.size()) stages.emplace_back();
    const Grain grain = fused_grain(graph, homes, value);
    stages[stage].push_back({.root = value,
                             .grain = grain,
                             .bands = ceil_div(node.shape.rows, grain.rows),
                             .grains = ceil_div(node.shape.cols, grain.cols)});
  }
  return stages;
}

/// A tall result of cheap operators goes in pieces that are as large as the budget allows, as many for each
/// worker.
void cut_tall(const Graph& graph, const Homes& homes, const Machine& machine, Share& share) {
  const Shape& shape = graph[share.root].shape;
  const auto is_small = [&](uint32_t grains_down) {
    Task task{.root = share.root,
              .region = {0, std::min(grains_down * share.grain.rows, shape.rows), 0,
                         std::min(share.strip_grains() * share.grain.cols, shape.cols)}};
    lower(graph, homes, machine, task);
    return fits(task, machine) && task.arena_bytes <= piece_budget(machine);
  };
  const uint32_t workers = machine.cores * machine.streams, most = ceil_div(share.bands, workers);
  share.strips = std::clamp(workers / share.bands, 1U, share.grains);
  while (share.strips < share.grains && !is_small(1)) share.strips = std::min(2 * share.strips, share.grains);
  const auto taller = std::views::iota(2U, most + 1);
  const auto tallest =
      static_cast<uint32_t>(1 + (std::ranges::partition_point(taller, is_small) - taller.begin()));
  share.bands = std::min(share.bands, round_up(ceil_div(share.bands, tallest), workers));
}

/// Gives each spare worker to the share whose strips read most.
void add_strips(std::span<Share> stage, uint32_t workers, bool only_early) {
  uint32_t busy = 0;
  for (Share& share : stage) {
    if (!share.is_settled) share.strips = ceil_div(share.grains, share.strip_grains());
    busy += share.bands * (share.is_settled ? 1 : share.strips);
  }
  while (true) {
    Share* slowest = nullptr;
    for (Share& share : stage) {
      if (share.is_settled || share.strips == share.grains || busy + share.bands > workers) continue;
      if (only_early && !share.is_early) continue;
      if (slowest == nullptr || share.strip_bytes() > slowest->strip_bytes()) slowest = &share;
    }
    if (slowest == nullptr) return;
    slowest->strips += 1;
    busy += slowest->bands;
  }
}

void choose_strips(std::span<Share> stage, uint32_t workers) {
  uint32_t busy = 0;
  for (const Share& share : stage) busy += share.bands;

  // With few workers to a band the shares would be too coarse, so each root takes all of them in turn.
  if (4 * busy > workers) {
    for (Share& share : stage) {
      if (!share.is_settled) share.strips = std::min(share.grains, ceil_div(workers, share.bands));
    }
    return;
  }
  add_strips(stage, workers, false);
  add_strips(stage, workers, true);  // with those that made no strip narrower
}

void settle(const Graph& graph, const Homes& homes, const Machine& machine, Share& share) {
  const Node& node = graph[share.root];
  if (share.grain.gives_tiles()) {
    require(machine.streams == 1, "`{}` ({}) needs a machine of one stream", node.name, node.op->name());
    require(can_give_tiles(node), "`{}` ({}) can go to one output at most", node.name, node.op->name());
    share.strips = share.grains;
  } else if (node.shape.is_tall() && !share.grain.heavy) {
    cut_tall(graph, homes, machine, share);
  } else {
    return;
  }
  share.is_settled = true;
}

Tiling tiling_of(const Node& node, const Share& share, const Machine& machine, const Choice& choice) {
  const Shape& shape = node.shape;
  require(uint64_t{choice.first_core} + choice.cores <= machine.cores, "`{}` cannot have cores {}:{}, of {}",
          node.name, choice.first_core, uint64_t{choice.first_core} + choice.cores, machine.cores);
  const uint32_t grains_down = ceil_div(ceil_div(shape.rows, share.grain.rows), share.bands);
  const uint32_t width = std::min(share.strip_grains() * share.grain.cols, shape.cols);
  return {.root = share.root,
          .grain = share.grain,
          .bands = share.bands,
          .height = std::min(grains_down * share.grain.rows, shape.rows),
          .width = width,
          .strips = share.bands * ceil_div(shape.cols, width),
          .least_worker = choice.first_core,
          .workers = choice.cores != 0 ? choice.cores : machine.cores * machine.streams,
          .column = choice.column != 0 ? choice.column : std::max(share.grain.column, 1U)};
}

}  // namespace

Region Tiling::strip_at(const Shape& shape, uint32_t band, uint32_t col) const {
  const auto top_of = [&](uint64_t number) {
    return static_cast<uint32_t>(
        std::min<uint64_t>(number * ceil_div(shape.rows, grain.rows) / bands * grain.rows, shape.rows));
  };
  return {top_of(band), top_of(band + 1) - top_of(band), col, std::min(width, shape.cols - col)};
}

void add_tasks(const Graph& graph, const Homes& homes, const Machine& machine, const Task& strip,
               std::vector<Task>& tasks) {
  Task task = strip;
  lower(graph, homes, machine, task);
  const Grain grain = fused_grain(graph, homes, strip.root);
  if (fits(task, machine) && strip.region.cols <= std::max(grain.widest, grain.cols)) {
    tasks.push_back(std::move(task));
    return;
  }
  if (strip.region.cols <= grain.cols) refuse_unfit(graph, task, machine);
  Task half = strip;
  half.region.cols = round_up(strip.region.cols / 2, grain.cols);
  add_tasks(graph, homes, machine, half, tasks);
  half.region.col += half.region.cols;
  half.region.cols = strip.region.cols - half.region.cols;
  add_tasks(graph, homes, machine, half, tasks);
}

std::vector<Stage> tile(const Graph& graph, const Homes& homes, const Machine& machine, const Plan& plan) {
  std::vector<Stage> stages;
  for (std::vector<Share>& shares : find_stages(graph, homes, machine)) {
    for (Share& share : shares) settle(graph, homes, machine, share);
    choose_strips(shares, machine.cores * machine.streams);
    Stage& stage = stages.emplace_back();
    uint32_t worker = 0;
    for (const Share& share : shares) {
      const Node& node = graph[share.root];
      Tiling& tiling = stage.emplace_back(tiling_of(node, share, machine, plan.placing_of(node)));
      tiling.first_worker = std::exchange(worker, worker + tiling.strips);
      // Tasks that give tiles may grow with their row, and so a middle one is typical.
      const uint32_t row =
          share.grain.gives_tiles() ? (share.bands - 1) / 2 * tiling.height : node.shape.rows - tiling.height;
      add_tasks(graph, homes, machine, {.root = share.root, .region = {row, tiling.height, 0, tiling.width}},
                tiling.sample);
    }
  }
  return stages;
}

}  // namespace headrace::compiler
