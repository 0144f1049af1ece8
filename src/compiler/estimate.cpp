#include "compiler/estimate.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <ranges>
#include <set>

#include "compiler/needs.h"
#include "compiler/traffic.h"

namespace headrace::compiler {
namespace {

constexpr uint32_t kPartsAtOnce = kLoadUnits - 2;

constexpr double kSkinnyLag = 0.15;  // of its time
constexpr double kNever = std::numeric_limits<double>::infinity();

struct Demand {
  double tiles = 0;
  double bytes = 0, memory_bytes = 0;  // of all tiles, and of those that come from DRAM
  double earliest = -kNever;           // when the tiles' addresses are known
};

/// The times of one strip, if nothing else delays it.
struct Profile {
  std::vector<Value> inputs;  // the results of other tasks that it loads
  /// Inputs that it needs only partway through, each with the time from that input's store to its own end.
  std::vector<std::pair<Value, double>> late;
  double waiting = 0, computing = 0;
  double entry_latency = 0;  // paid once, before a run of pipelined strips
  double lead = kNever;      // from its start until it takes its first tile
  double tail = 0;           // from its last tile to its end
  Demand demand;
  double placed_bytes = 0;  // of a tall result: what it moves between memory and the arena
  double source_bytes = 0;  // on the tensor cores: the graph inputs that all its strips read
};

/// A resource that delivers bytes in order, and only so far ahead of their use.
class Channel {
 public:
  /// Returns when a transfer that takes `time` ends, if its consumer begins at `start`.
  double deliver(double time, double start, double most_ahead, double earliest) {
    done_ = std::max({done_, start - most_ahead, earliest}) + time;
    busy_ += time;
    return done_;
  }

  double busy() const { return busy_; }

 private:
  double done_ = -kNever, busy_ = 0;
};

/// The end of a root's last strip, or of a worker's latest.
struct Finish {
  double time = 0;
  std::optional<size_t> segment;
};

bool has_skinny(const std::vector<Stage>& stages) {
  return std::ranges::any_of(std::views::join(stages),
                             [](const Tiling& tiling) { return tiling.sample.front().is_skinny(); });
}

class Estimator {
 public:
  Estimator(const Graph& graph, const Machine& machine, const CompileOptions& options, bool prefetches)
      : graph_(graph),
        machine_(machine),
        options_(options),
        costs_(options.costs),
        prefetches_(prefetches),
        slowdown_(prefetches ? 1 + costs_.drag : 1),
        traffic_(graph),
        stored_(graph),
        workers_(size_t{machine.cores} * machine.streams) {}

  Estimate run(const std::vector<Stage>& stages) {
    uint64_t arena_bytes = 0;
    for (const Stage& stage : stages) {
      for (const Tiling& tiling : stage) {
        for (const Task& task : tiling.sample) {
          add_traffic(graph_, task, traffic_);
          arena_bytes = std::max(arena_bytes, task.arena_bytes);
          takes_tiles_ |= task.takes_tiles();
        }
      }
    }
    slots_ = slots_beside(arena_offset(machine_, machine_.streams - 1) + arena_bytes, machine_);
    const bool has_small_tiles = graph_.has_packed_tensor() || has_skinny(stages);
    ring_bytes_ = machine_.streams == 1 && has_small_tiles ? ring_beside(arena_bytes, machine_) : 0;
    for (uint32_t number = 0; number < stages.size(); ++number) run_stage(stages[number], number);

    const Finish last = std::ranges::max(workers_, {}, &Finish::time);
    Estimate result{.step_ns = std::max(last.time + costs_.step_ns, memory_.busy()),
                    .prefetches = prefetches_};
    for (auto segment = last.segment; segment; segment = causes_[*segment])
      result.path.push_back(segments_[*segment]);
    std::ranges::reverse(result.path);
    return result;
  }

 private:
  bool is_tall(const Task& task) const { return graph_[task.root].shape.is_tall(); }

  /// How many of these tiles a core has room for.
  double room_for(const Demand& demand) const {
    if (ring_bytes_ == 0 || demand.tiles == 0) return slots_;
    return std::clamp<double>((ring_bytes_ - kTileBytes / 2.0) * demand.tiles / demand.bytes, slots_,
                              kQueueEntries);
  }

  void add_operands(const Task& task, Profile& profile) const {
    uint64_t bytes = 0, repeated_bytes = 0;  // every task loads a single row, such as a norm's weights
    uint32_t rows = 0;
    for (const MemoryUop& load : task.operands) {
      const MemoryFields& fields = load.uop.memory;
      const uint64_t own = uint64_t{fields.rows} * fields.cols * bytes_of(fields.place.dtype());
      bytes += own;
      repeated_bytes += graph_[load.data].shape.rows == 1 ? own : 0;
      rows = std::max(rows, fields.rows);
    }
    // The task waits for whichever input is stored last.
    std::optional<Value> latest;
    for (const auto* part : {&task.operands, &task.body}) {
      for (const MemoryUop& load : *part) {
        const Value input = load.awaited();
        if (!load.is_load() || !graph_[input].op) continue;
        if (part == &task.body && load.loads_place()) continue;
        profile.inputs.push_back(input);
        if (!latest || stored_[input].time > stored_[*latest].time) latest = input;
        if (input != load.data) profile.demand.earliest = stored_[input].time + costs_.counter.front();
      }
    }
    // These tasks are pipelined, so only the first pays for an edge. Each pays for its own loads and store.
    if (task.operands.empty() || is_tall(task)) {
      profile.entry_latency = latest ? costs_.counter.front() : 0;
      if (task.operands.empty()) return;
      const Region& out = task.region;
      bytes += uint64_t{out.rows} * out.cols * bytes_of(graph_[task.root].shape.dtype);
      profile.waiting += costs_.handoff.front() + static_cast<double>(bytes) / costs_.core_rate;
      profile.placed_bytes += static_cast<double>(bytes - repeated_bytes);
      return;
    }
    // If that input comes as tiles, none can be requested earlier, so the first tile adds to the edge.
    if (latest && std::ranges::count(task.operands, *latest, &MemoryUop::data) == 0) bytes += kTileBytes;
    const bool polls = !latest || goes_by_handoff(graph_[*latest], traffic_[*latest], options_);
    profile.waiting += slowdown_ * dot(polls ? costs_.handoff : costs_.counter, edge_terms(bytes, rows));
    // The load units wait for only a few results at once, and a lone warp stores a large one slowly.
    const uint32_t parts = parts_loaded_by(graph_, task);
    profile.waiting += (std::max(ceil_div(parts, kPartsAtOnce), 1U) - 1) * costs_.handoff.front() / 2;
    if (task.is_skinny()) {
      const Region& out = task.region;
      profile.computing += static_cast<double>(out.rows) * out.cols *
                           bytes_of(graph_[task.root].shape.dtype) / costs_.core_rate;
    }
  }

  /// Returns how many tiles the load has.
  uint32_t add_tiles(const Tiling& tiling, const MemoryUop& load, Profile& profile) {
    const MemoryFields& fields = load.uop.memory;
    const bool paged = load.uop.opcode == Opcode::kLoadPages;
    const auto [tiles, whole_bytes] = run_of(graph_, load, options_.positions);
    // A state's tiles are a task's own, and go both ways.
    const Op& op = *graph_[tiling.root].op;
    const bool is_state = op.writes_back && load.uop.opcode == Opcode::kLoadPicked;
    const auto bytes = static_cast<double>(whole_bytes) * (is_state ? 2 : 1);
    if (tiling.grain.gives_tiles()) {
      // The µop's own cost covers reads from L2. DRAM delivers each element of a graph input only once.
      const Node& source = graph_[load.data];
      if (!source.op && !paged && !is_state && sources_.insert({load.data, fields.col}).second)
        profile.source_bytes += bytes / fields.rows * source.shape.rows;
      return tiles;
    }
    profile.demand.tiles += tiles;
    profile.demand.bytes += bytes;
    if (!graph_[load.data].op) profile.demand.memory_bytes += bytes;
    return tiles;
  }

  Profile profile_of(const Tiling& tiling) {
    Profile profile;
    for (const Task& task : tiling.sample) {
      add_operands(task, profile);
      auto load = task.body.begin();
      for (size_t pc = 0; pc < task.compute.size(); ++pc) {
        const Uop& uop = task.compute[pc];
        if (uop.kind() != UopKind::kCompute) continue;
        uint32_t tiles = 0;
        for (; load != task.body.end() && load->consumer <= pc; ++load) {
          if (load->loads_tiles()) tiles += add_tiles(tiling, *load, profile);
          if (load->loads_place()) profile.late.emplace_back(load->data, costs_.handoff.front());
        }
        const Terms counts = uop_terms(uop, tiles);
        const Terms each = costs_in(graph_[task.root], uop.opcode, costs_);
        if (tiles != 0) {
          profile.lead = std::min(profile.lead, profile.waiting + profile.computing);
          profile.tail = 0;
        }
        profile.computing += slowdown_ * dot(each, counts);
        for (auto& [input, left] : profile.late) left += slowdown_ * dot(each, counts);
        profile.tail += slowdown_ * dot(each, {counts[0], counts[1]});
      }
    }
    // A skinny GEMM is hardly faster than memory, so after each late tile it stays behind for long.
    if (tiling.sample.front().is_skinny()) profile.tail += kSkinnyLag * profile.computing;
    const uint32_t buffers = buffers_for(tiling.sample.front().arena_bytes, machine_);
    if (!takes_tiles_ && is_tall(tiling.sample.front()) && buffers > 1) {
      // So many tasks are under way at a time, unless the handlers or memory cannot keep up with that.
      const double moving = profile.placed_bytes * machine_.cores / costs_.memory_rate;
      const double period =
          std::max({profile.computing, (profile.waiting + profile.computing) / buffers, moving});
      if (tiling.strips > tiling.workers) profile.waiting = period - profile.computing;
    }
    return profile;
  }

  template <class Visit>
  void for_each_worker(const Tiling& tiling, const Visit& visit) {
    for (uint32_t strip = 0; strip < tiling.strips; ++strip) visit(workers_[tiling.worker_of(strip)]);
  }

  /// Runs a root's strips as if memory kept up, and returns when the first of them takes a tile.
  double run_strips(const Tiling& tiling, const Profile& profile, uint32_t stage) {
    Finish ready;
    for (const Value input : profile.inputs)
      ready = std::ranges::max(ready, stored_[input], {}, &Finish::time);

    ready.time += profile.entry_latency;
    Segment segment{stage, tiling.root, profile.waiting, profile.computing};
    if (const Demand& own = profile.demand; own.tiles > room_for(own)) {
      const double late = own.bytes * (own.tiles - room_for(own)) / own.tiles / costs_.core_rate;
      segment.starved = std::max(profile.lead + late + profile.tail - segment.time(), 0.0);
    }
    if (tiling.sample.front().is_skinny()) {
      // It holds two steps, and needs two more on their way to keep its pace.
      const double room = room_for(profile.demand);
      segment.starved = std::max(segment.starved, profile.computing * (2 * kSkinnyTiles - room) / room);
    }
    const double queued =
        tiling.grain.gives_tiles() ? 0 : std::clamp(busy_until_ - ready.time, 0.0, costs_.queue_ns);
    segment.waiting += queued;
    for (const auto& [input, left] : profile.late)
      segment.waiting += std::max(stored_[input].time + left - ready.time - segment.time(), 0.0);
    double first = kNever;
    Finish latest_start;
    for_each_worker(tiling, [&](Finish& worker) {
      const Finish start = std::ranges::max(ready, worker, {}, &Finish::time);
      first = std::min(first, start.time);
      if (start.time >= latest_start.time) latest_start = start;
      worker = {start.time + segment.time(), segments_.size()};
    });
    stored_[tiling.root] = {latest_start.time + segment.time(), segments_.size()};
    causes_.push_back(latest_start.segment == segments_.size() ? ready.segment : latest_start.segment);
    const double rounds = ceil_div(tiling.strips, tiling.workers);
    if (tiling.grain.gives_tiles() || graph_[tiling.root].shape.is_tall())
      segment = {stage, tiling.root, profile.entry_latency + rounds * segment.waiting,
                 rounds * segment.computing};
    segments_.push_back(segment);
    return first + queued + profile.lead;
  }

  /// Returns when the last tile of a stage arrives, if the first is taken at `start`.
  double deliver(const Demand& demand, double start) {
    if (demand.tiles == 0) return 0;
    const double window = room_for(demand) * machine_.cores * demand.bytes / demand.tiles;
    const double prefetched = prefetches_ ? static_cast<double>(machine_.prefetch_bytes) * machine_.cores : 0;
    const double from_memory = demand.memory_bytes / costs_.memory_rate;
    const double from_cache =
        demand.memory_bytes / costs_.cache_rate + (demand.bytes - demand.memory_bytes) / costs_.shared_rate;
    busy_until_ = std::max(busy_until_, start) + from_memory;
    return std::max(memory_.deliver(from_memory, start, (window + prefetched) / costs_.memory_rate,
                                    demand.earliest),
                    cache_.deliver(from_cache, start, window / costs_.cache_rate, demand.earliest)) +
           costs_.spread_ns * std::max(1 - window / demand.bytes, 0.0);
  }

  void run_stage(const Stage& stage, uint32_t number) {
    sources_.clear();
    std::vector<Profile> profiles;
    Demand demand;
    double start = kNever, computing = 0;
    for (const Tiling& tiling : stage) {
      const Profile& profile = profiles.emplace_back(profile_of(tiling));
      start = std::min(start, run_strips(tiling, profile, number));
      // Strips at the edges are smaller than the sample, and bands after the first find their tiles cached.
      const Shape shape = computed_shape(graph_[tiling.root]);
      const double across = static_cast<double>(shape.cols) / tiling.width;
      const double bands = tiling.bands;
      demand.tiles += profile.demand.tiles * across * bands;
      demand.bytes += profile.demand.bytes * across * bands;
      demand.memory_bytes += profile.demand.memory_bytes * across * (shares_tiles(tiling) ? 1 : bands);
      demand.earliest = std::max(demand.earliest, profile.demand.earliest);
      demand.tiles += profile.source_bytes / kTileBytes;
      demand.bytes += profile.source_bytes;
      demand.memory_bytes += profile.source_bytes;
      computing += profile.computing * across * bands;
    }

    const double arrival = deliver(demand, start);
    for (size_t i = 0; i < stage.size(); ++i) {
      Finish& stored = stored_[stage[i].root];
      Segment& segment = segments_[segments_.size() - stage.size() + i];
      segment.mean_load = computing / static_cast<double>(workers_.size());
      const double end =
          profiles[i].demand.tiles + profiles[i].source_bytes == 0 ? 0 : arrival + profiles[i].tail;
      segment.starved += std::max(end - stored.time, 0.0);
      stored.time = std::max(stored.time, end);
      for_each_worker(stage[i], [&](Finish& worker) { worker.time = std::max(worker.time, end); });
      const double on_link = link_time(stage[i].root, segment.time());
      segment.waiting += on_link;
      stored.time += on_link;
    }
  }

  /// From a root's last store until every rank has it. A few rows all leave at the end, and many leave while
  /// the root is still `busy`. The cores go on meanwhile, and so do the loads of their next weights.
  double link_time(Value value, double busy) const {
    const Node& root = graph_[value];
    if (!is_exchange(root)) return 0;
    const double sending = sending_ns(graph_, root, costs_);
    const double latency = costs_.link_ns[goes_by_handoff(root, traffic_[value], options_) ? 0 : 1];
    return latency + (root.shape.is_tall() ? std::max(sending - busy, 0.0) : sending);
  }

  /// Whether all bands of rows read the same tiles. They do for weights, but each row has its own KV pages,
  /// and each expert slot its own weights.
  static bool shares_tiles(const Tiling& tiling) {
    return !tiling.grain.may_idle &&
           std::ranges::none_of(tiling.sample.front().body,
                                [](const MemoryUop& load) { return load.uop.opcode == Opcode::kLoadPages; });
  }

  const Graph& graph_;
  const Machine& machine_;
  const CompileOptions& options_;
  const Costs& costs_;
  bool prefetches_;
  double slowdown_;
  PerNode<Traffic> traffic_;
  uint32_t slots_ = 0, ring_bytes_ = 0;
  bool takes_tiles_ = false;

  PerNode<Finish> stored_;
  std::vector<Finish> workers_;
  std::set<std::pair<Value, uint32_t>> sources_;  // the graph inputs that the stage reads, by first column
  Channel memory_, cache_;
  double busy_until_ = 0;                      // until when memory is refilling slots
  std::vector<Segment> segments_;              // one for each root so far
  std::vector<std::optional<size_t>> causes_;  // the segment that each one waited for
};

}  // namespace

Estimate estimate(const Graph& graph, const Machine& machine, const std::vector<Stage>& stages,
                  const CompileOptions& options) {
  const auto with = [&](bool prefetch) { return Estimator(graph, machine, options, prefetch).run(stages); };
  const bool is_wide = std::ranges::any_of(std::views::join(stages), [&](const Tiling& tiling) {
    return tiling.grain.gives_tiles() || graph[tiling.root].shape.is_tall();
  });
  if (machine.prefetch_bytes == 0 || machine.streams != 1 || !options.overlap || is_wide) return with(false);
  // A skinny GEMM is no faster than memory, so it would never catch up.
  if (has_skinny(stages)) return with(false);
  if (options.prefetch) return with(*options.prefetch);
  return std::ranges::min(with(false), with(true), {}, &Estimate::step_ns);
}

}  // namespace headrace::compiler
