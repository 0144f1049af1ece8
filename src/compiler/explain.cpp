#include "compiler/explain.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "isa/text_table.h"

namespace headrace::compiler {
namespace {

std::string us(double ns) { return fmt::format("{:.1f}", ns * 1e-3); }

/// Lists the nodes that a root's tasks compute, in order.
void add_computed(const Draft& draft, Value value, std::vector<std::string>& names) {
  const Node& node = draft.graph[value];
  for (const Value input : node.inputs) {
    if (draft.homes[input].where == Where::kArena) add_computed(draft, input, names);
  }
  const std::string cut = draft.plan.of(node).decomposition;
  if (!node.absorbed.empty()) names.push_back(node.absorbed);
  const std::string name = cut.empty() ? node.name : fmt::format("{} ({})", node.name, cut);
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

std::string way_out(const Task& task, const Home& home) {
  const Uop& store = task.results.front().uop;
  if (store.opcode == Opcode::kStoreHandoff) return "handoff";
  if (store.memory.signal == kNone) return "store";
  return home.tiled ? "counter, tiles" : "counter";
}

std::string tiling_table(const Draft& draft, const std::vector<Task>& tasks) {
  PerNode<const Task*> some_task(draft.graph);
  for (const Task& task : tasks) some_task[task.root] = &task;

  std::vector<TextRow> rows{{"result", "strips", "of", "leaves by", "its tasks compute"}};
  std::map<TextRow, uint32_t> times;
  for (const Stage& stage : draft.stages) {
    for (const Tiling& tiling : stage) {
      std::vector<std::string> computed;
      add_computed(draft, tiling.root, computed);
      const TextRow row{draft.graph[tiling.root].name, std::to_string(tiling.strips),
                        fmt::format("{}x{}", tiling.height, tiling.width),
                        way_out(*some_task[tiling.root], draft.homes[tiling.root]),
                        fmt::format("{}", fmt::join(computed, ", "))};
      if (times[row]++ == 0) rows.push_back(row);
    }
  }
  for (TextRow& row : rows)
    row.insert(row.begin() + 1, &row == rows.data() ? "times" : std::to_string(times[row]));
  return text_table(rows, {4, 5});
}

std::string trial_table(std::vector<Trial> trials) {
  if (trials.empty()) return "  none\n";
  std::ranges::stable_sort(trials, std::greater(), &Trial::gain_ns);
  std::vector<TextRow> rows{{"change", "gain", ""}};
  for (const Trial& trial : trials)
    rows.push_back({trial.change, us(trial.gain_ns), trial.taken ? "taken" : ""});
  return text_table(rows);
}

std::string path_table(const Draft& draft) {
  std::vector<Link> sums;
  std::map<Family, std::pair<size_t, uint32_t>> known;  // the index in `sums`, and the number of segments
  for (const Link& link : draft.cost.path) {
    auto& [number, count] =
        known.try_emplace(family_of(draft.graph[link.root]), sums.size(), 0).first->second;
    if (count++ == 0) sums.push_back({.root = link.root});
    for (const auto part : {&Link::waiting, &Link::computing, &Link::starved, &Link::load})
      sums[number].*part += link.*part;
  }
  std::vector<TextRow> rows{{"result", "times", "waiting", "computing", "starved", "total", "mean load"}};
  for (const Link& sum : sums) {
    const Node& root = draft.graph[sum.root];
    rows.push_back({root.name, std::to_string(known[family_of(root)].second), us(sum.waiting),
                    us(sum.computing), us(sum.starved), us(sum.time()), us(sum.load)});
  }
  return text_table(rows);
}

}  // namespace

std::string explain(const Arrangement& arrangement, const std::vector<Trial>& trials, const Pruned& pruned,
                    const Program& program) {
  const auto& [draft, tasks, events, step_ns] = arrangement;
  const bool has_stages = draft.plan.sharing().policy == Policy::kStages;
  return fmt::format(
      "Tiling and fusion, for {} cores with {} slots, {} bytes of arena and {} of prefetch\n{}\n"
      "Changes to the rules that were weighed: µs a step\n{}\n"
      "Pruned\n"
      "  {} of {} waits for a counter: {} by flow order, {} by transitivity\n"
      "  {} of {} waits for a place, by flow order\n\n"
      "{}\n"
      "Predicted step: {:.3f} ms\n",
      program.cores.size(), program.slots, program.arena_bytes, program.prefetch_bytes,
      tiling_table(draft, tasks), trial_table(trials),
      pruned.counters_by_order + pruned.counters_by_transitivity, pruned.counters, pruned.counters_by_order,
      pruned.counters_by_transitivity, pruned.places_by_order, pruned.places,
      has_stages ? "Critical path: µs\n" + path_table(draft) : fmt::format("Policy: {}\n", describe(draft)),
      (has_stages ? draft.cost.step_ns : step_ns) * 1e-6);
}

}  // namespace headrace::compiler
