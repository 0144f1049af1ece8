#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <span>
#include <utility>

#include "compiler/passes.h"
#include "isa/address.h"

namespace headrace::compiler {
namespace {

constexpr uint8_t kFreeFlow = 0;

/// A round of polling takes longer with more bytes, so a larger handoff is divided among several load units.
constexpr uint32_t kPollBytes = 2 * 1024;

/// If an input has at most this many bands of rows, other cores read each band too, and bring it into L2.
constexpr uint32_t kSharedBands = 64;

/// Assigns a task's chains to its stream's flows, round-robin.
class Chains {
 public:
  Chains(uint32_t first_flow, uint32_t flows) : first_(first_flow), count_(flows) {}

  uint32_t flows() const { return count_; }

  /// These two take a flow out of the rotation and return it. If it is the only one, they return `instead`.
  uint8_t reserve_first(uint8_t instead) {
    if (count_ == 1) return instead;
    count_ -= 1;
    return first_++;
  }
  uint8_t reserve_last(uint8_t instead) { return count_ == 1 ? instead : first_ + --count_; }

  /// Loads that wait for one counter are a chain, and any other is a chain of its own.
  uint8_t flow_of(const MemoryFields& load) {
    if (load.wait == kNone) return next_flow();
    const auto [chain, is_new] = by_counter_.try_emplace({load.wait, load.plane});
    if (is_new) chain->second = next_flow();
    return chain->second;
  }

 private:
  uint8_t next_flow() { return first_ + assigned_++ % count_; }

  uint32_t first_, count_, assigned_ = 0;
  std::map<std::pair<uint16_t, uint16_t>, uint8_t> by_counter_;
};

/// Adds an operand's load to `loads`, in at most `most` pieces.
void add_pieces(const Uop& load, size_t most, std::vector<Uop>& loads) {
  const MemoryFields& whole = load.memory;
  const uint32_t element_bytes = bytes_of(whole.place.dtype());
  const uint32_t wanted =
      load.opcode == Opcode::kLoadHandoff ? ceil_div(whole.rows * whole.cols * element_bytes, kPollBytes) : 1;
  const auto pieces = static_cast<uint32_t>(std::min<size_t>(wanted, most));
  const uint32_t width = round_up(ceil_div(whole.cols, pieces), kLineBytes / element_bytes);
  for (uint32_t col = 0; col < whole.cols; col += width) {
    MemoryFields& piece = loads.emplace_back(load).memory;
    piece.col += col;
    piece.cols = std::min(width, whole.cols - col);
    piece.place = whole.place.from(0, col);
  }
}

/// A load unit takes about a microsecond to start a run, in which its tiles in flight drain. So a task with
/// many short runs alternates them between two flows.
bool has_short_runs(const Task& task) {
  constexpr uint32_t kShortRun = 8;  // tiles
  uint32_t runs = 0, tiles = 0;
  for (const MemoryUop& load : task.body) {
    if (!walks_tiles(load.uop.opcode) || load.is_woven()) continue;
    runs += 1;
    tiles += TileWalk(load.uop.memory, load.tile).count();
  }
  return runs >= 4 && tiles < kShortRun * runs;
}

class FlowAssigner {
 public:
  FlowAssigner(const std::vector<Task>& tasks, const Program& program, const Machine& machine,
               const CompileOptions& options)
      : program_(program),
        machine_(machine),
        options_(options),
        stored_(program.tensors.size()),
        has_skinny_(std::ranges::any_of(tasks, &Task::is_skinny)) {
    for (const Task& task : tasks) {
      for (const auto* part : {&task.body, &task.results}) {
        for (const MemoryUop& store : *part) {
          if (store.is_store()) stored_[store.uop.memory.tensor] = true;
        }
      }
    }
  }

  /// `overtaken_stores` is the number of stores in the tasks that its hoisted operands overtake.
  TaskCode join(const Task& task, size_t overtaken_stores) const {
    // The last unit streams half of a skinny GEMM's weights, which should not queue behind a wait.
    const uint32_t flows = (kLoadUnits - 1) / program_.streams - (has_skinny_ ? 1 : 0);
    const uint8_t first_flow = kFreeFlow + 1 + task.stream * flows;
    Chains chains(first_flow, options_.flows ? flows : 1);
    const bool tiles_wait = std::ranges::any_of(
        task.body, [&](const MemoryUop& part) { return part.loads_tiles() && may_wait(part.uop); });
    std::array<uint8_t, 2> free_flows{kFreeFlow, kFreeFlow}, waiting_flows{};
    if (tiles_wait) waiting_flows.fill(chains.reserve_first(first_flow));
    if (has_short_runs(task)) {
      free_flows[1] = chains.reserve_last(kFreeFlow);
      if (tiles_wait) waiting_flows[1] = chains.reserve_first(waiting_flows[0]);
    }
    const std::vector<Uop> operands = operands_of(task, overtaken_stores, chains.flows());

    TaskCode code{.compute = task.compute, .stage = task.stage, .core = task.core, .stream = task.stream};
    for (const Uop& load : operands) add_prefetch(load, code.memory);
    for (const Uop& load : operands) code.memory.emplace_back(load).memory.flow = chains.flow_of(load.memory);
    follow_indices(code.memory);
    const uint8_t last_flow = operands.empty() ? first_flow : code.memory.back().memory.flow;
    for (const MemoryUop& part : task.body) {
      if (part.loads_place()) {
        add_late_operand(part, chains, code);
        continue;
      }
      Uop& uop = code.memory.emplace_back(part.uop);
      if (!part.is_load()) continue;
      std::array<uint8_t, 2>& flow_pair = may_wait(uop) ? waiting_flows : free_flows;
      uop.memory.flow = options_.overlap ? flow_pair[0] : last_flow;
      std::swap(flow_pair[0], flow_pair[1]);
    }
    spread_weaves(code.memory);
    for (const MemoryUop& store : task.results)
      code.memory.emplace_back(store.uop).recv = &store == &task.results.front() ? 1 : 0;

    for (Uop& uop : code.memory) {
      if (uop.is_memory()) uop.stream = static_cast<uint8_t>(task.stream);
      if (uop.kind() == UopKind::kLoad && uop.opcode != Opcode::kPrefetch) uop.send = 1;
    }
    std::ranges::find(code.compute, UopKind::kCompute, &Uop::kind)->recv =
        static_cast<uint8_t>(operands.size());
    code.compute.back().send = 1;
    return code;
  }

 private:
  /// Picked weights wait for their index, but should not queue behind the tiles of x as well. A picked state
  /// waits only for the previous step. So both stay on flow 0, unless a second stream shares that flow. But
  /// a single picked row of an input, such as a bias, would only delay the weights there.
  bool may_wait(const Uop& load) const {
    if (load.opcode == Opcode::kLoadPicked && machine_.streams == 1)
      return program_.tensors[load.memory.tensor].tile.rows == 1 && !stored_[load.memory.tensor] &&
             !has_skinny_;
    return stored_[load.memory.tensor] || (load.memory.index != kNone && stored_[load.memory.index]);
  }

  /// Moves a load with a computed index to the flow of the earlier load that waits for that index.
  static void follow_indices(std::vector<Uop>& operands) {
    for (size_t i = 1; i < operands.size(); ++i) {
      MemoryFields& load = operands[i].memory;
      for (const Uop& earlier : std::span(operands).first(i)) {
        if (earlier.opcode == Opcode::kLoad && earlier.memory.tensor == load.index)
          load.flow = earlier.memory.flow;
      }
    }
  }

  static void add_late_operand(const MemoryUop& operand, Chains& chains, TaskCode& code) {
    std::vector<Uop> pieces;
    add_pieces(operand.uop, chains.flows(), pieces);
    for (Uop& load : pieces) {
      load.memory.after = 1;
      load.memory.flow = chains.flow_of(load.memory);
      code.memory.push_back(load);
    }
    std::ranges::find(std::span(code.compute).subspan(operand.consumer), UopKind::kCompute, &Uop::kind)
        ->recv += pieces.size();
  }

  /// Each load of a weave needs its own unit. Those that may wait count up from flow 1, others down from 0.
  void spread_weaves(std::vector<Uop>& memory) const {
    const uint32_t units = 1 + (kLoadUnits - 1) / program_.streams;
    uint32_t waiting = 0, free = 0;
    for (Uop& uop : memory) {
      if (!uop.is_memory() || uop.memory.weave == 0) continue;
      uop.memory.flow = may_wait(uop) ? kFreeFlow + ++waiting : (kFreeFlow + units - free++) % units;
      if (uop.memory.more == 0) waiting = free = 0;
    }
  }

  std::vector<Uop> operands_of(const Task& task, size_t overtaken_stores, size_t flows) const {
    std::vector<Uop> operands;
    for (size_t i = 0; i < task.operands.size(); ++i) {
      const size_t still_to_come = task.operands.size() - i - 1;
      Uop load = task.operands[i].uop;
      load.memory.after = task.is_hoisted(i) ? std::min<size_t>(overtaken_stores + 1, UINT8_MAX) : 1;
      add_pieces(load, std::min(flows, kQueueEntries - operands.size() - still_to_come), operands);
    }
    // A unit runs its loads in order, so those that can start soonest go first.
    std::ranges::stable_sort(
        operands, {}, [&](const Uop& load) { return std::pair{load.memory.after == 1, may_wait(load)}; });
    return operands;
  }

  /// Prefetches an operand that is likely to have left L2 since the last step: a layer's own parameters, or
  /// rows that only this task reads. A hoisted operand loads early enough without that.
  void add_prefetch(const Uop& load, std::vector<Uop>& memory) const {
    const MemoryFields& from = load.memory;
    const Layout& layout = program_.tensors[from.tensor].layout;
    const bool is_shared = layout.planes == 1 && layout.rows <= kSharedBands * from.rows;
    if (machine_.is_split() || may_wait(load) || from.after != 1 || from.index != kNone || is_shared) return;
    memory.emplace_back(Opcode::kPrefetch, MemoryFields{.row = from.row,
                                                        .col = from.col,
                                                        .rows = from.rows,
                                                        .cols = from.cols,
                                                        .tensor = from.tensor,
                                                        .plane = from.plane,
                                                        .flow = kFreeFlow});
  }

  const Program& program_;
  const Machine& machine_;
  const CompileOptions& options_;
  std::vector<bool> stored_;  // by tensor
  bool has_skinny_;
};

}  // namespace

std::vector<TaskCode> assign_flows(const std::vector<Task>& tasks, const Program& program,
                                   const Machine& machine, const CompileOptions& options) {
  const FlowAssigner assigner(tasks, program, machine, options);
  std::vector<TaskCode> codes;
  codes.reserve(tasks.size());
  std::map<std::pair<uint32_t, uint32_t>, std::vector<size_t>> stores;  // by core and stream
  for (const Task& task : tasks) {
    std::vector<size_t>& earlier = stores[{task.core, task.stream}];
    const std::span latest = std::span(earlier).last(std::min<size_t>(task.overtakes, earlier.size()));
    codes.push_back(assigner.join(task, std::reduce(latest.begin(), latest.end())));
    earlier.push_back(task.stores());
  }
  return codes;
}

}  // namespace headrace::compiler
