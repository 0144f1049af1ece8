#include "compiler/prune.h"

#include <array>
#include <map>
#include <set>
#include <utility>

namespace headrace::compiler {
namespace {

/// Goes through one core's memory µops in order. Only loads are ever in an operator's loops.
class Pruner {
 public:
  void visit(Uop& uop) {
    if (uop.opcode == Opcode::kLoop) depth_ += 1;
    if (uop.opcode == Opcode::kEnd) depth_ -= 1;
    if (uop.kind() == UopKind::kStore) stores_[uop.stream] += 1;
    if (uop.kind() != UopKind::kLoad) return;

    MemoryFields& load = uop.memory;
    Unit& unit = units_[load.flow % kLoadUnits];
    const int32_t store = stores_[uop.stream] - load.after;
    if (unit.counters.contains({load.wait, load.plane})) load.wait = kNone;
    if (unit.latest_store[uop.stream] >= store) load.after = 0;

    if (depth_ > 0) return;  // the loop may not run at all
    if (load.wait != kNone) unit.counters.emplace(load.wait, load.plane);
    if (load.after != 0) unit.latest_store[uop.stream] = store;
  }

 private:
  /// What a unit has waited for.
  struct Unit {
    std::set<std::pair<uint16_t, uint16_t>> counters;  // by dependency and plane
    std::array<int32_t, kMaxStreams> latest_store{INT32_MIN, INT32_MIN};
  };

  std::array<Unit, kLoadUnits> units_;
  std::array<int32_t, kMaxStreams> stores_{};
  uint32_t depth_ = 0;
};

}  // namespace

void prune(const std::vector<Task>& tasks, std::vector<TaskCode>& codes) {
  std::map<uint32_t, Pruner> cores;
  for (size_t i = 0; i < tasks.size(); ++i) {
    Pruner& core = cores[tasks[i].core];
    for (Uop& uop : codes[i].memory) core.visit(uop);
  }
}

}  // namespace headrace::compiler
