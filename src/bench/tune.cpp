#include "bench/tune.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "engine/target.h"
#include "graph/op.h"
#include "isa/require.h"
#include "trace/file.h"

namespace headrace::bench {
namespace {

constexpr size_t kMostCuts = 3, kFinalists = 3;
constexpr double kHopeless = 1.25;    // times the best prediction
constexpr double kLeastGain = 0.005;  // any less may be noise
constexpr double kFirstRoundNs = 4e6, kFinalNs = 30e6;

/// Rewrites, in which `{0}` stands for the name of each matmul of a group.
using Recipe = std::vector<std::string>;

struct Group {
  std::vector<std::string> names;
  const Node* node = nullptr;
};

std::vector<Group> groups_of(const Graph& graph) {
  std::map<Value, Group> by_input;
  std::set<std::string> seen;
  for (const Node& node : graph.nodes()) {
    if (!node.op || std::ranges::none_of(node.op->decompositions(), &Decomposition::is_wide)) continue;
    if (!seen.insert(node.name).second) continue;
    by_input[node.inputs[0]].names.push_back(node.name);
    by_input[node.inputs[0]].node = &node;
  }
  std::vector<Group> groups;
  groups.reserve(by_input.size());
  for (const auto& [input, group] : by_input) groups.push_back(group);
  return groups;
}

/// Extends each of `recipes` by each of `rewrites` in turn.
std::vector<Recipe> crossed(const std::vector<Recipe>& recipes, const std::set<std::string>& rewrites) {
  std::vector<Recipe> all;
  for (const Recipe& recipe : recipes) {
    for (const std::string& rewrite : rewrites) {
      all.push_back(recipe);
      if (!rewrite.empty()) all.back().push_back(rewrite);
    }
  }
  return all;
}

class Tuner {
 public:
  Tuner(Stopwatch& stopwatch, const Workload& work, const Costs& costs)
      : stopwatch_(stopwatch), work_(work), machine_(stopwatch.device().machine()), costs_(costs) {}

  Tuning run() {
    const std::vector<Group> groups = groups_of(work_.graph);
    require(!groups.empty(), "there is nothing to tune: no product has rows enough for the tensor cores");
    for (const Group& group : groups) {
      // What the compiler would choose by itself remains a candidate.
      std::vector<Recipe> finalists =
          best_of(with_pipelines(best_cuts(group)), kFinalists, group, kFirstRoundNs);
      const double before = time({}, group, kFinalNs);
      finalists = best_of(finalists, 1, group, kFinalNs);
      if (!finalists.empty() && time(finalists[0], group, kFinalNs) < (1 - kLeastGain) * before)
        chosen_ = rewrites_with(finalists[0], group);
    }
    result_.schedule = Schedule::text_of(chosen_);
    result_.tuned_ns = time({}, {}, kFinalNs);
    chosen_.clear();
    result_.untuned_ns = time({}, {}, kFinalNs);
    if (result_.tuned_ns >= result_.untuned_ns) {
      result_.schedule = Schedule::text_of({});
      result_.tuned_ns = result_.untuned_ns;
    }
    return result_;
  }

 private:
  std::vector<std::string> rewrites_with(const Recipe& recipe, const Group& group) const {
    std::vector<std::string> rewrites = chosen_;
    for (const std::string& name : group.names) {
      for (const std::string& rewrite : recipe) rewrites.push_back(fmt::format(fmt::runtime(rewrite), name));
    }
    return rewrites;
  }

  CompileOptions options_with(const Recipe& recipe, const Group& group) const {
    return Schedule(Schedule::text_of(rewrites_with(recipe, group)), "tuning")
        .applied_to(stopwatch_.compile_options(costs_));
  }

  std::vector<Recipe> best_cuts(const Group& group) {
    std::vector<Recipe> cuts;
    for (const Decomposition& offer : group.node->op->decompositions()) {
      const auto [rows, cols, parts, depth] = offer.traits;
      if (offer.is_wide && depth == 1)
        cuts.push_back(
            {fmt::format("split {{0}} {}x{}", rows, cols), fmt::format("split_k {{0}} {}", parts)});
    }
    std::multimap<double, Recipe> ranked;
    for (const Recipe& cut : cuts) {
      result_.weighed += 1;
      try {
        ranked.emplace(predict(work_.graph, machine_, options_with(cut, group)), cut);
      } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a cut that does not fit is out
      }
    }
    cuts.clear();
    for (const auto& [ns, cut] : ranked) {
      if (cuts.size() < kMostCuts && ns <= kHopeless * ranked.begin()->first) cuts.push_back(cut);
    }
    return cuts;
  }

  std::vector<Recipe> with_pipelines(std::vector<Recipe> recipes) const {
    if (machine_.cluster == 1)
      return crossed(recipes, {"", "reorder {0} 1"});  // the rest is all the same to a CPU
    recipes = crossed(recipes, {"pipeline {0} 1", "pipeline {0} 2"});
    recipes = crossed(recipes, {"", "multicast {0} off"});
    recipes = crossed(recipes, {"", "reorder {0} 8"});
    // Fewer cores, each with as many tasks, stay in step and so share more of their loads.
    const uint32_t even = std::bit_floor(machine_.cores);
    return crossed(recipes, {"", even == machine_.cores ? "" : fmt::format("place {{0}} 0:{}", even)});
  }

  /// Nanoseconds a step, or infinity if the schedule is refused or its program has been timed at this length.
  double time(const Recipe& recipe, const Group& group, double launch_ns,
              std::vector<Program>* seen = nullptr) {
    try {
      const Program program = compile(work_.graph, machine_, options_with(recipe, group));
      if (seen != nullptr && std::ranges::count(*seen, program) != 0) return INFINITY;
      if (seen != nullptr) seen->push_back(program);
      return stopwatch_.time(*stopwatch_.load(work_, program), launch_ns);
    } catch (const InputError&) {
      if (recipe.empty()) throw;
      return INFINITY;
    }
  }

  std::vector<Recipe> best_of(const std::vector<Recipe>& recipes, size_t count, const Group& group,
                              double launch_ns) {
    std::vector<Program> seen;
    std::multimap<double, Recipe> ranked;
    for (const Recipe& recipe : recipes) ranked.emplace(time(recipe, group, launch_ns, &seen), recipe);
    if (count > 1) result_.timed += seen.size();
    std::vector<Recipe> best;
    for (const auto& [ns, recipe] : ranked) {
      if (best.size() < count && std::isfinite(ns)) best.push_back(recipe);
    }
    return best;
  }

  Stopwatch& stopwatch_;
  const Workload& work_;
  Machine machine_;
  const Costs& costs_;
  std::vector<std::string> chosen_;
  Tuning result_;
};

}  // namespace

Rate measure_rate(Stopwatch& stopwatch, const Workload& work, const std::optional<Schedule>& schedule,
                  bool traced) {
  Device& device = stopwatch.device();
  const Costs costs = llm::costs_of(device);
  Rate rate;
  const Program program =
      schedule ? schedule->compile(work.graph, device.machine(), stopwatch.compile_options(costs))
               : llm::compile_tuned(work.graph, device, stopwatch.compile_options(costs), work.shape,
                                    &rate.is_tuned);
  const std::unique_ptr<Executable> executable = stopwatch.load(work, program, traced);
  const double ns = stopwatch.time_sustained(*executable);
  rate.ms = ns * 1e-6;
  rate.tflops = work.flops / ns * 1e-3;
  rate.trace = trace::capture(device, program, *executable);
  return rate;
}

Tuning tune(Stopwatch& stopwatch, const Workload& work, const Costs& costs) {
  return Tuner(stopwatch, work, costs).run();
}

}  // namespace headrace::bench
