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

/// The grains from the top of a result to its bottom.
uint32_t grains_in(uint32_t rows, const Grain& grain) {
  return grain.period == 0 ? ceil_div(rows, grain.rows)
                           : rows / grain.period * ceil_div(grain.period, grain.rows);
}

/// A root as bands of rows, each cut into the same number of strips.
struct Cut {
  Value root{};
  Grain grain;
  uint32_t bands = 0;
  uint32_t grains = 0;  // across a band
  uint32_t strips = 1;
  bool is_fixed = false;
  bool is_early = false;  // as in Tiling
  uint32_t stream = 0;
  Partition partition;  // the workers that it may use

  uint32_t strip_grains() const { return ceil_div(grains, strips); }
  uint64_t strip_bytes() const { return strip_grains() * grain.bytes; }
  uint64_t bytes() const { return uint64_t{bands} * grains * grain.bytes; }
  std::pair<uint32_t, Partition> location() const { return {stream, partition}; }
};

/// With two streams, loads are merged by stage, so no root may then depend on another of the same stage.
std::vector<std::vector<Cut>> find_stages(const Graph& graph, const Homes& homes, const Machine& machine) {
  PerNode<uint32_t> ready(graph);  // the first stage that may use a node
  std::vector<std::vector<Cut>> stages;
  for (const Value value : values_of(graph)) {
    const Node& node = graph[value];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Value input = node.inputs[i];
      const bool is_same_stage =
          node.op->reach(i) == Reach::kLate && homes[input].where == Where::kGlobal && machine.streams == 1;
      if (is_same_stage) std::ranges::find(stages[ready[input] - 1], input, &Cut::root)->is_early = true;
      ready[value] = std::max(ready[value], ready[input] - (is_same_stage ? 1 : 0));
    }
    if (homes[value].where != Where::kGlobal) continue;
    const uint32_t stage = ready[value]++;
    if (stage == stages.size()) stages.emplace_back();
    const Grain grain = fused_grain(graph, homes, value);
    stages[stage].push_back({.root = value,
                             .grain = grain,
                             .bands = grains_in(node.shape.rows, grain),
                             .grains = ceil_div(computed_shape(node).cols, grain.cols)});
  }
  return stages;
}

uint64_t pieces_of(std::span<const Cut> stage) {
  uint64_t pieces = 0;
  for (const Cut& cut : stage) pieces += uint64_t{cut.bands} * cut.grains;
  return pieces;
}

/// The roots that lead only to updates of sources and that read weights, and the roots after those.
PerNode<uint8_t> side_work_of(const Graph& graph, const std::vector<std::vector<Cut>>& stages) {
  PerNode<uint8_t> leads_out(graph), is_side(graph);
  for (const Value value : values_of(graph) | std::views::reverse) {
    if (!graph[value].sinks.empty()) leads_out[value] = 1;
    for (const Value input : graph[value].inputs) leads_out[input] |= leads_out[value];
  }
  for (const Cut& cut : std::views::join(stages))
    is_side[cut.root] = leads_out[cut.root] == 0 && cut.grain.heavy && !graph[cut.root].shape.is_tall();
  for (const Value value : values_of(graph)) {
    for (const Value input : graph[value].inputs) is_side[value] |= is_side[input];
  }
  return is_side;
}

/// Such work, as a drafter's on its own cache, would crowd the stages of the layer that it follows. So a
/// short chain of it starts after the stage that reads most. That is the head, and sampling leaves the memory
/// idle.
void defer_side_work(const Graph& graph, const Homes& homes, std::vector<std::vector<Cut>>& stages) {
  constexpr uint32_t kMostStages = 6;
  const PerNode<uint8_t> is_side = side_work_of(graph, stages);
  PerNode<uint32_t> depth(graph);  // the stages of side work before a node's own
  for (const Value value : values_of(graph)) {
    for (const Value input : graph[value].inputs) {
      if (is_side[input] == 0) continue;
      depth[value] = std::max(depth[value], depth[input] + (homes[input].where == Where::kGlobal ? 1 : 0));
    }
    if (depth[value] >= kMostStages) return;
  }
  std::vector<Cut> side;
  size_t first = 0;
  uint64_t most_bytes = 0;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (const Cut& cut : stages[stage]) {
      if (is_side[cut.root] != 0) {
        side.push_back(cut);
        first = std::max(first, stage - depth[cut.root]);
      } else if (cut.bytes() >= most_bytes) {
        most_bytes = cut.bytes();
        first = std::max(first, stage + 1);
      }
    }
    std::erase_if(stages[stage], [&](const Cut& cut) { return is_side[cut.root] != 0; });
  }
  stages.resize(stages.size() + kMostStages);
  for (const Cut& cut : side) stages[first + depth[cut.root]].push_back(cut);
  std::erase_if(stages, [](const std::vector<Cut>& stage) { return stage.empty(); });
}

/// Nothing in a step waits for a root that only updates a source. So a small one leaves a crowded stage for
/// the next in which most workers are idle, if its layer has one.
void defer_updates(const Graph& graph, uint32_t workers, std::vector<std::vector<Cut>>& stages) {
  for (auto stage = stages.begin(); stage != stages.end(); ++stage) {
    const Node& last = graph[stage->back().root];
    const Shape& shape = last.shape;
    if (stage->size() == 1 || last.op->has_result || shape.is_tall() || shape.rows <= 2 ||
        pieces_of(*stage) <= workers)
      continue;
    const auto next_layer = std::find_if(stage + 1, stages.end(), [&](const auto& later) {
      return graph[later.back().root].name == last.name;
    });
    const auto idle = std::find_if(stage + 1, next_layer,
                                   [&](const auto& later) { return 2 * pieces_of(later) <= workers; });
    if (idle == next_layer) continue;
    idle->push_back(stage->back());
    stage->pop_back();
  }
}

/// Gives each spare worker to the root whose strips read most.
void add_strips(std::span<Cut> stage, uint32_t workers, bool only_early) {
  uint32_t busy = 0;
  for (Cut& cut : stage) {
    if (!cut.is_fixed) cut.strips = ceil_div(cut.grains, cut.strip_grains());
    busy += cut.bands * (cut.is_fixed ? 1 : cut.strips);
  }
  while (true) {
    Cut* slowest = nullptr;
    for (Cut& cut : stage) {
      if (cut.is_fixed || cut.strips == cut.grains || busy + cut.bands > workers) continue;
      if (only_early && !cut.is_early) continue;
      if (slowest == nullptr || cut.strip_bytes() > slowest->strip_bytes()) slowest = &cut;
    }
    if (slowest == nullptr) return;
    slowest->strips += 1;
    busy += slowest->bands;
  }
}

/// Strips per band: enough to occupy every worker, or one fewer if that saves a mostly idle round.
uint32_t strips_for_all(const Cut& cut, uint32_t workers) {
  constexpr double kLeastSaving = 0.2;  // rounds overlap, so a smaller one may be a loss
  const auto length = [&](uint32_t strips) {
    const uint32_t width = ceil_div(cut.grains, strips);
    return static_cast<double>(width) * ceil_div(cut.bands * ceil_div(cut.grains, width), workers);
  };
  const uint32_t enough = std::min(cut.grains, ceil_div(workers, cut.bands));
  return enough > 1 && length(enough - 1) < (1 - kLeastSaving) * length(enough) ? enough - 1 : enough;
}

void choose_strips(std::span<Cut> stage, uint32_t workers) {
  uint32_t busy = 0;
  for (const Cut& cut : stage) busy += cut.bands;

  // With few workers per band the division would be too coarse, so each root gets all workers in turn.
  if (4 * busy > workers) {
    for (Cut& cut : stage) {
      if (!cut.is_fixed) cut.strips = strips_for_all(cut, workers);
    }
    return;
  }
  add_strips(stage, workers, false);
  add_strips(stage, workers, true);  // workers whose extra strip made no strip narrower go to the early roots
}

Tiling tiling_of(const Node& node, const Cut& cut, const Machine& machine, const Choice& choice) {
  const Shape shape = computed_shape(node);
  require(uint64_t{choice.first_core} + choice.cores <= machine.cores, "`{}` cannot have cores {}:{}, of {}",
          node.name, choice.first_core, uint64_t{choice.first_core} + choice.cores, machine.cores);
  const uint32_t grains_down = ceil_div(ceil_div(shape.rows, cut.grain.rows), cut.bands);
  const uint32_t width = std::min(cut.strip_grains() * cut.grain.cols, shape.cols);
  const Partition partition = choice.cores != 0 ? Partition{choice.first_core, choice.cores} : cut.partition;
  return {.root = cut.root,
          .grain = cut.grain,
          .bands = cut.bands,
          .height = std::min(grains_down * cut.grain.rows, shape.rows),
          .width = width,
          .strips = cut.bands * ceil_div(shape.cols, width),
          .least_worker = partition.first_core,
          .workers = partition.cores,
          .column = choice.column != 0 ? choice.column : std::max(cut.grain.column, 1U),
          .stream = cut.stream,
          .is_early = cut.is_early};
}

class Tiler {
 public:
  Tiler(const Graph& graph, const Homes& homes, const Machine& machine, const Plan& plan,
        const std::vector<std::vector<Cut>>& stages)
      : graph_(graph), homes_(homes), machine_(machine), plan_(plan), jobs_(graph, homes) {
    const auto takes_tiles = [&](const Cut& cut) { return first_task(cut, 1, 1).takes_tiles(); };
    takes_tiles_ = std::ranges::any_of(std::views::join(stages), takes_tiles);
    has_panels_ =
        std::ranges::any_of(std::views::join(stages), [](const Cut& cut) { return cut.grain.gives_tiles(); });
  }

  Stage run(std::vector<Cut> cuts) const {
    for (Cut& cut : cuts) assign_partition(cut);
    std::ranges::stable_sort(cuts, {}, &Cut::location);
    Stage stage;
    for (auto first = cuts.begin(); first != cuts.end();) {
      const auto end = std::ranges::upper_bound(cuts, first->location(), {}, &Cut::location);
      add_partition({std::exchange(first, end), end}, stage);
    }
    std::ranges::sort(stage, {}, &Tiling::root);
    return stage;
  }

 private:
  /// The root's top-left task of this size. It is lowered, but may not fit.
  Task first_task(const Cut& cut, uint32_t grains_down, uint32_t grains_across) const {
    const Shape shape = computed_shape(graph_[cut.root]);
    Task task{.root = cut.root,
              .region = {0, std::min(grains_down * cut.grain.rows, shape.rows), 0,
                         std::min(grains_across * cut.grain.cols, shape.cols)},
              .stream = cut.stream};
    lower(graph_, homes_, machine_, task);
    return task;
  }

  void assign_partition(Cut& cut) const {
    if (machine_.is_split()) {
      cut.stream = kVectorStream;
      const Task least = first_task(cut, 1, 1);
      if (!fits(least, machine_) || std::ranges::any_of(least.compute, is_matrix_work)) cut.stream = 0;
    }
    const std::vector<Partition>& partitions = plan_.sharing().partitions[cut.stream];
    if (!partitions.empty()) cut.partition = partitions[jobs_.numbers[cut.root] % partitions.size()];
    if (cut.partition.cores == 0) cut.partition = {0, machine_.cores * machine_.streams};
  }

  bool is_tall_and_cheap(const Cut& cut) const {
    return graph_[cut.root].shape.is_tall() && (!cut.grain.heavy || !takes_tiles_);
  }

  /// A task of the wide kernel has a fixed cost of microseconds, and the tensor cores can spare one more
  /// slot, unless the machine has few.
  uint32_t budget_beside_tiles(const Cut& cut) const {
    const uint32_t budget = piece_budget(machine_, cut.stream);
    const uint32_t larger = std::min(budget + kTileBytes, arena_budget(machine_));
    constexpr uint32_t kEnoughSlots = 8;
    return has_panels_ && !machine_.is_split() && slots_beside(larger, machine_) >= kEnoughSlots ? larger
                                                                                                 : budget;
  }

  /// The arena for a task of a tall result, of which a worker gets `rounds`. Large tasks spread their fixed
  /// cost, but nothing overlaps the first one's loads or the last one's store.
  uint32_t tall_budget(const Cut& cut, uint32_t rounds) const {
    constexpr uint32_t kManyRounds = 12;
    if (takes_tiles_ || machine_.is_split()) return budget_beside_tiles(cut);
    return rounds >= kManyRounds ? overlap_budget(machine_) : arena_budget(machine_) / 2;
  }

  void add_partition(std::span<Cut> cuts, Stage& stage) const {
    const uint32_t workers = cuts.front().partition.cores;
    uint64_t tall_bytes = 0;
    for (const Cut& cut : cuts) tall_bytes += is_tall_and_cheap(cut) ? cut.bytes() : 0;
    for (Cut& cut : cuts) {
      if (cut.grain.gives_tiles() || cut.grain.may_idle) cut_to_pieces(cut);
      if (!is_tall_and_cheap(cut)) continue;
      // The roots of a wave fill the machine together, so each is cut only for its share of the workers.
      cut_tall(cut, plan_.sharing().goes_by_waves() ? ceil_div(workers * cut.bytes(), tall_bytes) : workers);
    }
    if (!share_among_light(cuts, workers)) choose_strips(cuts, workers);

    uint32_t worker = 0;
    for (Cut& cut : cuts) {
      if (has_panels_ && !cut.is_fixed) limit_arena(cut);
      Tiling& tiling = stage.emplace_back(limit_duration(cut));
      tiling.first_worker = std::exchange(worker, worker + tiling.strips);
    }
  }

  /// Light roots take about as long whatever their size. So several that have many rows run side by side, if
  /// need be in taller bands. Returns false, and changes nothing, unless they are such roots and those bands
  /// are small.
  bool share_among_light(std::span<Cut> cuts, uint32_t workers) const {
    uint64_t bytes = 0, bands = 0;
    for (const Cut& cut : cuts) {
      if (cut.grain.heavy || cut.is_fixed) return false;
      bytes += cut.bytes();
      bands += cut.bands;
    }
    if (cuts.size() == 1 || 4 * bands <= workers) return false;
    const bool all_fit = pieces_of(cuts) <= workers;
    std::vector<Cut> shared(cuts.begin(), cuts.end());
    for (Cut& cut : shared) {
      const uint32_t share =
          all_fit ? workers : std::max<uint32_t>(workers * cut.bytes() / std::max<uint64_t>(bytes, 1), 1);
      const uint32_t grains_down = ceil_div(cut.bands, share);
      if (grains_down > 1 && first_task(cut, grains_down, 1).arena_bytes > piece_budget(machine_, cut.stream))
        return false;
      cut.bands = ceil_div(cut.bands, grains_down);
      cut.strips = std::min(share / cut.bands, cut.grains);
    }
    std::ranges::copy(shared, cuts.begin());
    return true;
  }

  void cut_to_pieces(Cut& cut) const {
    const Node& node = graph_[cut.root];
    require(machine_.streams == 1, "`{}` ({}) needs a machine of one stream", node.name, node.op->name);
    require(!machine_.is_split() || !cut.grain.both_units, "`{}` ({}) needs both execution units", node.name,
            node.op->name);
    require(can_give_tiles(node), "`{}` ({}) can go to one output at most", node.name, node.op->name);
    cut.strips = cut.grains;
    cut.is_fixed = true;
  }

  /// Cuts a tall result of cheap operators into the largest tasks that the arena budget allows, equally many
  /// for each worker. In a wave, a task's height is a power of two, so that it divides the events' bands.
  void cut_tall(Cut& cut, uint32_t workers) const {
    const auto is_small = [&](uint32_t grains_down) {
      const Task task = first_task(cut, grains_down, cut.strip_grains());
      const uint32_t rounds = ceil_div(cut.bands, grains_down) / workers;
      return fits(task, machine_) && task.arena_bytes <= tall_budget(cut, rounds);
    };
    cut.strips = std::clamp(workers / cut.bands, 1U, cut.grains);
    while (cut.strips < cut.grains && !is_small(1)) cut.strips = std::min(2 * cut.strips, cut.grains);
    const auto heights = std::views::iota(2U, ceil_div(cut.bands, workers) + 1);
    const auto most_grains =
        static_cast<uint32_t>(1 + (std::ranges::partition_point(heights, is_small) - heights.begin()));
    cut.bands = plan_.sharing().goes_by_waves()
                    ? ceil_div(cut.bands, std::bit_floor(most_grains))
                    : std::min(cut.bands, round_up(ceil_div(cut.bands, most_grains), workers));
    cut.is_fixed = true;
  }

  Tiling sampled(const Cut& cut) const {
    const Node& node = graph_[cut.root];
    Tiling tiling = tiling_of(node, cut, machine_, plan_.placing_of(node));
    // Tensor-core tasks may take longer in later rows, as in causal attention, so a middle one is typical.
    const uint32_t bands = cut.grain.period == 0 ? cut.bands : grains_in(cut.grain.period, cut.grain);
    const uint32_t row =
        cut.grain.gives_tiles() ? (bands - 1) / 2 * tiling.height : node.shape.rows - tiling.height;
    add_tasks(graph_, homes_, machine_,
              {.root = cut.root, .region = {row, tiling.height, 0, tiling.width}, .stream = cut.stream},
              tiling.sample);
    return tiling;
  }

  /// One task with a large arena, such as a prompt's head, would take slots from the tensor cores for the
  /// whole step. So its strips are halved, as long as they keep work enough to pay for starting them.
  void limit_arena(Cut& cut) const {
    constexpr uint32_t kLeastBytes = 8 * kTileBytes;
    const auto is_large = [&](const Task& task) { return task.arena_bytes > budget_beside_tiles(cut); };
    while (cut.strips < cut.grains && cut.strip_bytes() >= 2 * kLeastBytes &&
           std::ranges::any_of(sampled(cut).sample, is_large))
      cut.strips = std::min(2 * cut.strips, cut.grains);
  }

  /// Halves the strips until they meet `longest_ns`, or until most of their time is a task's fixed cost.
  Tiling limit_duration(Cut& cut) const {
    constexpr double kLeastSaving = 0.25;
    const CompileOptions& options = plan_.options();
    const auto time_of = [&](const Tiling& tiling) {
      return nanoseconds(needs_of(graph_, tiling.sample.front(), options), machine_, options.costs);
    };
    Tiling tiling = sampled(cut);
    while (options.longest_ns != 0 && cut.strips < cut.grains && time_of(tiling) > options.longest_ns) {
      cut.strips = std::min(2 * cut.strips, cut.grains);
      Tiling halved = sampled(cut);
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
  bool takes_tiles_ = false, has_panels_ = false;
};

}  // namespace

Region Tiling::strip_at(const Shape& shape, uint32_t band, uint32_t col) const {
  const uint32_t period = grain.period == 0 ? shape.rows : grain.period, in_period = grains_in(period, grain);
  const auto top_of = [&](uint64_t number) {
    const uint64_t above = number * grains_in(shape.rows, grain) / bands;
    return static_cast<uint32_t>(above / in_period * period + above % in_period * grain.rows);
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
  // Bands are sized by the first, but other rows may need more, as those of a `concat` can.
  const bool is_wide = strip.region.cols > grain.cols;
  if (!is_wide && strip.region.rows <= grain.rows) refuse_unfit(graph, task, machine);
  const auto start = is_wide ? &Region::col : &Region::row, size = is_wide ? &Region::cols : &Region::rows;
  Task half = strip;
  half.region.*size = round_up(strip.region.*size / 2, is_wide ? grain.cols : grain.rows);
  add_tasks(graph, homes, machine, half, tasks);
  half.region.*start += half.region.*size;
  half.region.*size = strip.region.*size - half.region.*size;
  add_tasks(graph, homes, machine, half, tasks);
}

std::vector<Stage> tile(const Graph& graph, const Homes& homes, const Machine& machine, const Plan& plan) {
  std::vector<Stage> stages;
  std::vector<std::vector<Cut>> found = find_stages(graph, homes, machine);
  if (machine.streams == 1) {
    defer_side_work(graph, homes, found);
    defer_updates(graph, machine.cores, found);
  }
  const Tiler tiler(graph, homes, machine, plan, found);
  stages.reserve(found.size());
  for (std::vector<Cut>& cuts : found) stages.push_back(tiler.run(std::move(cuts)));
  return stages;
}

}  // namespace headrace::compiler
