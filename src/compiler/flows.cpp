#include "compiler/flows.h"

#include <algorithm>
#include <map>
#include <utility>

namespace headrace::compiler {
namespace {

constexpr uint8_t kWeightFlow = 0;
constexpr uint8_t kWaitingTileFlow = 1;
constexpr uint8_t kFirstOperandFlow = 2;
constexpr uint32_t kOperandFlows = kLoadUnits - kFirstOperandFlow;

/// A unit's round of polling grows longer with its bytes, so a handoff above this is shared among several.
constexpr uint32_t kPollBytes = 2 * 1024;

/// Adds an operand's load to `loads`, in at most `most` pieces.
void add_pieces(const Uop& load, size_t most, std::vector<Uop>& loads) {
  const MemoryFields& whole = load.memory;
  const uint32_t element_bytes = bytes_of(whole.place.dtype());
  const uint32_t wanted =
      load.opcode == Opcode::kLoadHandoff ? ceil_div(whole.rows * whole.cols * element_bytes, kPollBytes) : 1;
  const auto pieces = static_cast<uint32_t>(std::min<size_t>({wanted, kOperandFlows, most}));
  const uint32_t width = round_up(ceil_div(whole.cols, pieces), kLineBytes / element_bytes);
  for (uint32_t col = 0; col < whole.cols; col += width) {
    MemoryFields& piece = loads.emplace_back(load).memory;
    piece.col += col;
    piece.cols = std::min(width, whole.cols - col);
    piece.place = whole.place.from(0, col);
  }
}

/// The task before it on its stream has `previous_stores`.
TaskCode join(const Task& task, size_t previous_stores, const Program& program,
              const std::vector<bool>& stored) {
  const auto may_wait = [&](const Uop& load) {
    return stored[load.memory.tensor] || (load.memory.index != kNone && stored[load.memory.index]);
  };

  std::vector<Uop> operands;
  for (size_t i = 0; i < task.operands.size(); ++i) {
    const size_t still_to_come = task.operands.size() - i - 1;
    Uop load = task.operands[i].uop;
    load.memory.after = task.is_hoisted(i) ? std::min<size_t>(previous_stores + 1, UINT8_MAX) : 1;
    add_pieces(load, kQueueEntries - operands.size() - still_to_come, operands);
  }
  // A unit runs its loads in order, so those that can start soonest go first.
  std::ranges::stable_sort(
      operands, {}, [&](const Uop& load) { return std::pair{load.memory.after == 1, may_wait(load)}; });

  TaskCode code{.compute = task.compute};
  for (const Uop& load : operands) {
    // Since the last step the weights have pushed everything else out of the cache.
    const MemoryFields& from = load.memory;
    const bool differs_by_layer = program.tensors[from.tensor].layout.planes > 1;
    if (may_wait(load) || from.index != kNone || !differs_by_layer) continue;
    code.memory.emplace_back(Opcode::kPrefetch, MemoryFields{.row = from.row,
                                                             .col = from.col,
                                                             .rows = from.rows,
                                                             .cols = from.cols,
                                                             .tensor = from.tensor,
                                                             .plane = from.plane,
                                                             .flow = kWeightFlow});
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    Uop& load = code.memory.emplace_back(operands[i]);
    load.send = 1;
    load.memory.flow = static_cast<uint8_t>(kFirstOperandFlow + i % kOperandFlows);
  }
  for (const MemoryUop& part : task.body) {
    Uop& uop = code.memory.emplace_back(part.uop);
    if (!uop.is_memory()) continue;
    uop.send = 1;
    uop.memory.flow = may_wait(uop) ? kWaitingTileFlow : kWeightFlow;
  }
  for (const MemoryUop& store : task.results) {
    code.memory.emplace_back(store.uop).recv = &store == &task.results.front() ? 1 : 0;
  }
  for (Uop& uop : code.memory) {
    if (uop.is_memory()) uop.stream = static_cast<uint8_t>(task.stream);
  }

  std::ranges::find(code.compute, UopKind::kCompute, &Uop::kind)->recv =
      static_cast<uint8_t>(operands.size());
  code.compute.back().send = 1;
  return code;
}

}  // namespace

std::vector<TaskCode> assign_flows(const std::vector<Task>& tasks, const Program& program) {
  std::vector<bool> stored(program.tensors.size());
  for (const Task& task : tasks) {
    for (const MemoryUop& store : task.results) stored[store.uop.memory.tensor] = true;
  }
  std::vector<TaskCode> codes;
  codes.reserve(tasks.size());
  std::map<std::pair<uint32_t, uint32_t>, size_t> latest_stores;  // by core and stream
  for (const Task& task : tasks) {
    const size_t previous_stores =
        std::exchange(latest_stores[{task.core, task.stream}], task.results.size());
    codes.push_back(join(task, previous_stores, program, stored));
  }
  return codes;
}

}  // namespace headrace::compiler
