#include "bench/overlap.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "bench/jobs.h"
#include "compiler/compile.h"
#include "engine/target.h"
#include "isa/limits.h"
#include "isa/require.h"
#include "trace/file.h"

namespace headrace::bench {
namespace {

using enum Policy;

constexpr std::array kContenders{kStages, kPair, kShares, kQueues, kReady, kByCost};

/// No task here depends on data, so `ready` is told to claim them all.
CompileOptions options_for(Policy policy, const Graph& graph, const Costs& costs) {
  CompileOptions options{.costs = costs, .policy = policy};
  for (const Node& node : graph.nodes()) {
    if (policy == kReady && node.op) options.pinned[node.name] = {.path = Path::kGlobal, .claimed = true};
  }
  return options;
}

struct Compiled {
  Program program;
  Way way;
};

Compiled compiled(const Graph& graph, const Machine& machine, const CompileOptions& options) {
  CompileReport report;
  Program program = compile(graph, machine, options, &report);
  const double us = report.timetable_ns * 1e-3;
  return {std::move(program), {std::string(name_of(options.policy)), report.sharing, us, us}};
}

/// The rows with which the softmax and the matvec each take as long as the GEMM.
template <class Time>
JobSets::Rows matched_rows(const JobSets& sets, const Time& time) {
  const double gemm = time(sets.gemm());
  const auto scaled = [&](uint32_t rows, double taken) {
    return round_up(static_cast<uint32_t>(std::ceil(rows * std::min(gemm / taken, 16.0))), kPanelRows);
  };
  const JobSets::Rows usual = sets.usual_rows();
  return {scaled(usual.softmax, time(sets.softmax(usual.softmax))),
          scaled(usual.stream, time(sets.stream(usual.stream)))};
}

/// Programs that are launched in turn, a step each.
using Round = std::vector<std::unique_ptr<Executable>>;

/// The share of the cores' time in which both of their streams are in a compute µop.
double both_busy(const trace::Timeline& timeline) {
  const size_t cores = timeline.program().cores.size();
  trace::Nanos both = 0;
  for (uint32_t core = 0; core < cores; ++core) {
    for (const trace::Span& matrix : timeline.unit(core, kFirstComputeUnit)) {
      for (const trace::Span& vector : timeline.unit(core, kFirstComputeUnit + kVectorStream))
        both += std::max<trace::Nanos>(
            std::min(matrix.finish, vector.finish) - std::max(matrix.start, vector.start), 0);
    }
  }
  return static_cast<double>(both) / static_cast<double>(timeline.length() * cores);
}

class Bench {
 public:
  Bench(Stopwatch& stopwatch, Stopwatch* second)
      : stopwatch_(stopwatch),
        second_(second),
        machine_(stopwatch.device().machine()),
        costs_(llm::costs_of(stopwatch.device())),
        sets_(machine_.cores) {}

  OverlapBench run(bool keeps_trace) {
    const JobSets::Rows rows =
        matched_rows(sets_, [&](const NamedGraph& job) { return time(apart({&job, 1}, machine_)); });
    std::vector<JobSet> sets = sets_.contests(rows);
    sets.push_back(JobSets::least());
    OverlapBench result;
    for (const JobSet& set : sets) result.contests.push_back(contest(set));
    result.latencies = latencies(sets_.short_beside_long(rows.stream));

    const auto timeline =
        traced(together(sets.front().jobs), {.costs = costs_, .policy = kPair}, keeps_trace);
    result.both_busy = both_busy(*timeline);
    if (keeps_trace) result.trace = trace::write_file(*timeline);
    return result;
  }

 private:
  Round apart(std::span<const NamedGraph> jobs, const Machine& machine, bool on_two_streams = false) {
    Round round;
    for (const NamedGraph& job : jobs) {
      Stopwatch& own = on_two_streams && round.size() % 2 == 1 ? *second_ : stopwatch_;
      round.push_back(own.load({job.graph}, compile(job.graph, machine, {.costs = costs_})));
    }
    return round;
  }

  /// The µs that a round takes, once a card has settled at its power limit.
  double time(std::span<const std::unique_ptr<Executable>> round) {
    const auto run = [&](uint32_t rounds) {
      for (uint32_t done = 0; done < rounds; ++done) {
        for (const auto& executable : round) executable->launch(1);
      }
      for (const auto& executable : round) stopwatch_.finish(*executable);
    };
    return 1e-3 * median_step_ns(run, second_ != nullptr ? 40e6 : 2e6, /*probe_steps=*/2, /*warm_ups=*/3);
  }

  /// A program for all the cores leaves no room for another, so this also tries half of them for each.
  Way on_two_streams(const JobSet& set) {
    Machine half = machine_;
    half.cores = machine_.cores / 2 / machine_.cluster * machine_.cluster;
    const double whole = time(apart(set.jobs, machine_, true)), halves = time(apart(set.jobs, half, true));
    return {"two streams", fmt::format("{} cores a launch", whole < halves ? machine_.cores : half.cores),
            std::min(whole, halves)};
  }

  Contest contest(const JobSet& set) {
    Contest result{set.name};
    const Round round = apart(set.jobs, machine_);
    for (size_t job = 0; job < round.size() && round.size() <= 3; ++job)
      result.alone_us.push_back(time(std::span(round).subspan(job, 1)));
    result.ways.push_back({"back to back", "", time(round)});
    if (second_ != nullptr) result.ways.push_back(on_two_streams(set));

    const Graph graph = together(set.jobs);
    for (const Policy policy : kContenders) {
      auto [program, way] = compiled(graph, machine_, options_for(policy, graph, costs_));
      way.us = time(std::array{stopwatch_.load({graph}, program)});
      result.ways.push_back(std::move(way));
    }
    return result;
  }

  /// Traces a launch of one step, so that none of its work is done ahead.
  std::unique_ptr<trace::Timeline> traced(const Graph& graph, const CompileOptions& options,
                                          bool has_ceiling = false) {
    Device& device = stopwatch_.device();
    const Program program = compile(graph, machine_, options);
    const auto executable = stopwatch_.load({graph}, program, /*traced=*/true);
    for (int launch = 0; launch < 8; ++launch) stopwatch_.run(*executable, 1);
    return std::make_unique<trace::Timeline>(trace::Recording{
        device.name(), has_ceiling ? device.measure_read_ceiling() * 1e-9 : 1, program, executable->trace()});
  }

  Latency latency(const std::string& name, const Graph& graph, const CompileOptions& options) {
    const auto timeline = traced(graph, options);
    trace::Nanos first = INT64_MAX, stored = 0, last = 0;
    for (const trace::Span& span : std::views::join(timeline->units())) {
      first = std::min(first, span.issue);
      last = std::max(last, span.finish);
      if (span.kind() == UopKind::kStore && timeline->name_of(span.op) == "short.y")
        stored = std::max(stored, span.finish);
    }
    return {name, trace::microseconds(stored - first), trace::microseconds(last - first)};
  }

  std::vector<Latency> latencies(const JobSet& set) {
    constexpr uint32_t kLongestNs = 10'000;
    const Graph graph = together(set.jobs);
    CompileOptions cut = options_for(kReady, graph, costs_);
    cut.longest_ns = kLongestNs;
    return {latency("alone", set.jobs.front().graph, {.costs = costs_}),
            latency("uncut", graph, options_for(kReady, graph, costs_)),
            latency(fmt::format("cut to {} µs", kLongestNs / 1000), graph, cut)};
  }

  Stopwatch& stopwatch_;
  Stopwatch* second_;
  Machine machine_;
  Costs costs_;
  JobSets sets_;
};

}  // namespace

OverlapBench bench_overlap(Stopwatch& stopwatch, Stopwatch* second, bool keeps_trace) {
  return Bench(stopwatch, second).run(keeps_trace);
}

std::vector<Contest> simulate_overlap(const Costs& costs) {
  require(costs.cores <= kMaxCores, "a machine has at most {} cores, not {}", kMaxCores, costs.cores);
  const Machine machine{.cores = static_cast<uint32_t>(costs.cores),
                        .local_bytes = static_cast<uint32_t>(costs.local_bytes),
                        .in_flight_bytes = kTileBytes};
  const auto alone = [&](const NamedGraph& job) {
    return compiled(job.graph, machine, {.costs = costs}).way.us;
  };
  const JobSets sets(machine.cores);
  std::vector<Contest> contests;
  for (const JobSet& set : sets.contests(matched_rows(sets, alone))) {
    Contest& contest = contests.emplace_back(Contest{set.name});
    for (const NamedGraph& job : set.jobs) contest.alone_us.push_back(alone(job));
    const double all = std::reduce(contest.alone_us.begin(), contest.alone_us.end());
    contest.ways.push_back({"back to back", "", all, all});
    if (set.jobs.size() > 3) contest.alone_us.clear();
    const Graph graph = together(set.jobs);
    for (const Policy policy : kContenders)
      contest.ways.push_back(compiled(graph, machine, options_for(policy, graph, costs)).way);
  }
  return contests;
}

}  // namespace headrace::bench
