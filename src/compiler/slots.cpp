#include <algorithm>
#include <array>
#include <deque>
#include <span>
#include <utility>

#include "compiler/passes.h"
#include "isa/address.h"

namespace headrace::compiler {
namespace {

/// What µops of one stream hold until their task can run.
struct Resources {
  uint64_t slots = 0, entries = 0;
  std::array<uint32_t, kLoadUnits + 1> waiting{};  // at each load unit, and at the store unit

  void add(const Resources& other) {
    slots += other.slots;
    entries += other.entries;
    for (size_t unit = 0; unit < waiting.size(); ++unit) waiting[unit] += other.waiting[unit];
  }

  /// Whether this much may be parked. The other stream must keep at least half of the slots.
  bool may_park(const Program& program) const {
    return slots <= program.slots / 2 && entries <= kQueueEntries && std::ranges::max(waiting) <= kUnitDepth;
  }
};

/// µops that must stay adjacent: a single one, or a sequence that uses registers, which the streams share.
struct Piece {
  size_t task = 0;
  uint32_t stage = 0;
  std::span<const Uop> uops;
  Resources held;
};

Resources resources_of(std::span<const Uop> uops, const Program& program) {
  Resources held;
  for (const Uop& uop : uops) {
    if (uop.opcode == Opcode::kLoop || uop.opcode == Opcode::kLoadPages)
      held.slots += UINT32_MAX;  // the number is not known until run time
    if (!uop.is_memory()) continue;
    const MemoryFields& fields = uop.memory;
    const bool is_run = walks_tiles(uop.opcode);
    const uint32_t entries =
        is_run ? TileWalk(fields, program.tensors[fields.tensor].tile).count() : uop.send;
    held.entries += entries;
    held.slots += is_run ? entries : 0;
    held.waiting[uop.kind() == UopKind::kStore ? kLoadUnits : fields.flow % kLoadUnits] += 1;
  }
  return held;
}

class Merger {
 public:
  explicit Merger(const Program& program) : program_(program) {}

  void add(size_t number, const TaskCode& task, uint32_t stream) {
    for (std::span<const Uop> uops = task.memory; !uops.empty();) {
      const auto is_store = [](const Uop& uop) { return uop.kind() == UopKind::kStore; };
      const size_t count = uops[0].is_memory() ? 1 : std::ranges::find_if(uops, is_store) - uops.begin();
      streams_[stream].pending.push_back(
          {number, task.stage, uops.first(count), resources_of(uops.first(count), program_)});
      uops = uops.subspan(count);
    }
  }

  Section run() {
    Section section;
    for (size_t task = SIZE_MAX; !streams_[0].pending.empty() || !streams_[1].pending.empty();) {
      Stream& stream = next();
      const Piece piece = stream.pending.front();
      stream.pending.pop_front();
      stream.emitted.push_back(piece);
      if (std::exchange(task, piece.task) != piece.task) section.emplace_back();
      section.back().insert(section.back().end(), piece.uops.begin(), piece.uops.end());
    }
    return section;
  }

 private:
  struct Stream {
    std::deque<Piece> pending;
    std::vector<Piece> emitted;
  };

  Stream& next() {
    auto& [first, second] = streams_;
    if (first.pending.empty()) return second;
    if (second.pending.empty()) return first;
    const auto urgency = [](const Stream& stream) {
      return std::pair{stream.pending.front().held.slots, stream.pending.front().task};
    };
    Stream& shorter = urgency(first) < urgency(second) ? first : second;
    Stream& longer = &shorter == &first ? second : first;

    const uint32_t stage = longer.pending.front().stage;
    if (shorter.pending.front().stage <= stage) return shorter;
    Resources parked = shorter.pending.front().held;
    for (auto piece = shorter.emitted.rbegin(); piece != shorter.emitted.rend() && piece->stage > stage;
         ++piece)
      parked.add(piece->held);
    return parked.may_park(program_) ? shorter : longer;
  }

  const Program& program_;
  std::array<Stream, kMaxStreams> streams_;
};

}  // namespace

std::vector<Section> order_for_slots(const std::vector<TaskCode>& codes, const Program& program,
                                     const Machine& machine) {
  std::vector<std::vector<size_t>> numbers(machine.cores);
  for (size_t i = 0; i < codes.size(); ++i) numbers[codes[i].core].push_back(i);
  std::vector<Section> sections;
  for (const std::vector<size_t>& own : numbers) {
    Merger merger(program);
    for (const size_t i : own) merger.add(i, codes[i], machine.is_split() ? 0 : codes[i].stream);
    sections.push_back(merger.run());
  }
  return sections;
}

}  // namespace headrace::compiler
