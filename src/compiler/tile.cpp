#include "compiler/tile.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <span>
#include <utility>

#include "compiler/jobs.h"
#include "compiler/lower.h"
#include "compiler/needs.h"
#include "isa/operands.h"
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
  bool is_early = false;  // as in Tiling
  uint32_t stream = 0;
  Lane lane;  // the workers that it may use

  uint32_t strip_grains() const { return ceil_div(grains, strips); }
  uint64_t strip_bytes() const { return strip_grains() * grain.bytes; }
  uint64_t bytes() const { return uint64_t{bands} * grains * grain.bytes; }
  std::pair<uint32_t, Lane> whereabouts() const { return {stream, lane}; }
};

/// With two streams, loads are merged by stage, so no root may then depend on another of the same stage.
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

/// Gives each spare worker to the root whose strips read most.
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

/// Strips per band: enough to occupy every worker, or one fewer if that saves a mostly idle round.
uint32_t strips_for_all(const Share& share, uint32_t workers) {
  constexpr double kLeastSaving = 0.2;  // rounds overlap, so a smaller one may be a loss
  const auto length = [&](uint32_t strips) {
    const uint32_t width = ceil_div(share.grains, strips);
    return static_cast<double>(width) * ceil_div(share.bands * ceil_div(share.grains, width), workers);
  };
  const uint32_t enough = std::min(share.grains, ceil_div(workers, share.bands));
  return enough > 1 && length(enough - 1) < (1 - kLeastSaving) * length(enough) ? enough - 1 : enough;
}

void choose_strips(std::span<Share> stage, uint32_t workers) {
  uint32_t busy = 0;
  for (const Share& share : stage) busy += share.bands;

  // With few workers per band the division would be too coarse, so each root gets all workers in turn.
  if (4 * busy > workers) {
    for (Share& share : stage) {
      if (!share.is_settled) share.strips = strips_for_all(share, workers);
    }
    return;
  }
  add_strips(stage, workers, false);
  add_strips(stage, workers, true);  // workers whose extra strip made no strip narrower go to the early roots
}

Tiling tiling_of(const Node& node, const Share& share, const Machine& machine, const Choice& choice) {
  const Shape& shape = node.shape;
  require(uint64_t{choice.first_core} + choice.cores <= machine.cores, "`{}` cannot have cores {}:{}, of {}",
          node.name, choice.first_core, uint64_t{choice.first_core} + choice.cores, machine.cores);
  const uint32_t grains_down = ceil_div(ceil_div(shape.rows, share.grain.rows), share.bands);
  const uint32_t width = std::min(share.strip_grains() * share.grain.cols, shape.cols);
  const Lane lane = choice.cores != 0 ? Lane{choice.first_core, choice.cores} : share.lane;
  return {.root = share.root,
          .grain = share.grain,
          .bands = share.bands,
          .height = std::min(grains_down * share.grain.rows, shape.rows),
          .width = width,
          .strips = share.bands * ceil_div(shape.cols, width),
          .least_worker = lane.first_core,
          .workers = lane.cores,
          .column = choice.column != 0 ? choice.column : std::max(share.grain.column, 1U),
          .stream = share.stream,
          .is_early = share.is_early};
}

class Tiler {
 public:
  Tiler(const Graph& graph, const Homes& homes, const Machine& machine, const Plan& plan)
      : graph_(graph), homes_(homes), machine_(machine), plan_(plan), jobs_(graph, homes) {}

  Stage run(std::vector<Share> shares) const {
    for (Share& share : shares) assign_lane(share);
    std::ranges::stable_sort(shares, {}, &Share::whereabouts);
    Stage stage;
    for (auto first = shares.begin(); first != shares.end();) {
      const auto end = std::ranges::upper_bound(shares, first->whereabouts(), {}, &Share::whereabouts);
      add_lane({std::exchange(first, end), end}, stage);
    }
    std::ranges::sort(stage, {}, &Tiling::root);
    return stage;
  }

 private:
  /// The root's top-left task of this size. It is lowered, but may not fit.
  Task piece_of(const Share& share, uint32_t grains_down, uint32_t grains_across) const {
    const Shape& shape = graph_[share.root].shape;
    Task task{.root = share.root,
              .region = {0, std::min(grains_down * share.grain.rows, shape.rows), 0,
                         std::min(grains_across * share.grain.cols, shape.cols)},
              .stream = share.stream};
    lower(graph_, homes_, machine_, task);
    return task;
  }

  void assign_lane(Share& share) const {
    if (machine_.is_split()) {
      share.stream = kVectorStream;
      const Task least = piece_of(share, 1, 1);
      if (!fits(least, machine_) || std::ranges::any_of(least.compute, is_matrix_work)) share.stream = 0;
    }
    const std::vector<Lane>& lanes = plan_.sharing().lanes[share.stream];
    if (!lanes.empty()) share.lane = lanes[jobs_.numbers[share.root] % lanes.size()];
    if (share.lane.cores == 0) share.lane = {0, machine_.cores * machine_.streams};
  }

  bool goes_in_pieces(const Share& share) const {
    return graph_[share.root].shape.is_tall() && !share.grain.heavy;
  }

  void add_lane(std::span<Share> shares, Stage& stage) const {
    const uint32_t workers = shares.front().lane.cores;
    uint64_t tall_bytes = 0;
    for (const Share& share : shares) tall_bytes += goes_in_pieces(share) ? share.bytes() : 0;
    for (Share& share : shares) {
      if (share.grain.gives_tiles()) cut_to_tiles(share);
      if (!goes_in_pieces(share)) continue;
      // The roots of a wave fill the machine together, so each is cut only for its share of the workers.
      cut_tall(share,
               plan_.sharing().goes_by_waves() ? ceil_div(workers * share.bytes(), tall_bytes) : workers);
    }
    choose_strips(shares, workers);

    uint32_t worker = 0;
    for (Share& share : shares) {
      Tiling& tiling = stage.emplace_back(cut_short(share));
      tiling.first_worker = std::exchange(worker, worker + tiling.strips);
    }
  }

  void cut_to_tiles(Share& share) const {
    const Node& node = graph_[share.root];
    require(machine_.streams == 1, "`{}` ({}) needs a machine of one stream", node.name, node.op->name());
    require(!machine_.is_split() || !share.grain.both_units, "`{}` ({}) needs both execution units",
            node.name, node.op->name());
    require(can_give_tiles(node), "`{}` ({}) can go to one output at most", node.name, node.op->name());
    share.strips = share.grains;
    share.is_settled = true;
  }

  /// Cuts a tall result of cheap operators into the largest tasks that the arena budget allows, equally many
  /// for each worker. In a wave, a task's height is a power of two, so that it divides the events' bands.
  void cut_tall(Share& share, uint32_t workers) const {
    const auto is_small = [&](uint32_t grains_down) {
      const Task task = piece_of(share, grains_down, share.strip_grains());
      return fits(task, machine_) && task.arena_bytes <= piece_budget(machine_, share.stream);
    };
    share.strips = std::clamp(workers / share.bands, 1U, share.grains);
    while (share.strips < share.grains && !is_small(1))
      share.strips = std::min(2 * share.strips, share.grains);
    const auto taller = std::views::iota(2U, ceil_div(share.bands, workers) + 1);
    const auto tallest =
        static_cast<uint32_t>(1 + (std::ranges::partition_point(taller, is_small) - taller.begin()));
    share.bands = plan_.sharing().goes_by_waves()
                      ? ceil_div(share.bands, std::bit_floor(tallest))
                      : std::min(share.bands, round_up(ceil_div(share.bands, tallest), workers));
    share.is_settled = true;
  }

  Tiling sampled(const Share& share) const {
    const Node& node = graph_[share.root];
    Tiling tiling = tiling_of(node, share, machine_, plan_.placing_of(node));
    // Tensor-core tasks may take longer in later rows, as in causal attention, so a middle one is typical.
    const uint32_t row =
        share.grain.gives_tiles() ? (share.bands - 1) / 2 * tiling.height : node.shape.rows - tiling.height;
    add_tasks(graph_, homes_, machine_,
              {.root = share.root, .region = {row, tiling.height, 0, tiling.width}, .stream = share.stream},
              tiling.sample);
    return tiling;
  }

  /// Halves the strips until they meet `longest_ns`, or until most of their time is a task's fixed cost.
  Tiling cut_short(Share& share) const {
    constexpr double kLeastSaving = 0.25;
    const CompileOptions& options = plan_.options();
    const auto time_of = [&](const Tiling& tiling) {
      return nanoseconds(needs_of(graph_, tiling.sample.front(), options), machine_, options.costs);
    };
    Tiling tiling = sampled(share);
    while (options.longest_ns != 0 && share.strips < share.grains && time_of(tiling) > options.longest_ns) {
      share.strips = std::min(2 * share.strips, share.grains);
      Tiling halved = sampled(share);
      if (time_of(halved) > (1 - kLeastSaving) * time_of(tiling)) break;
      tiling = std::move(halved);
    }
    return tiling;
  }

  const Graph& graph_;
  const Homes& homes_;
  const Machine& machine_;
  const Plan& plan_;
  Jobs jobs_;
};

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
  const Tiler tiler(graph, homes, machine, plan);
  std::vector<Stage> stages;
  for (std::vector<Share>& shares : find_stages(graph, homes, machine))
    stages.push_back(tiler.run(std::move(shares)));
  return stages;
}

}  // namespace headrace::compiler
