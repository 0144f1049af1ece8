#include "compiler/schedule.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "isa/require.h"
#include "isa/text_scanner.h"

namespace headrace {
namespace {

constexpr TextFormat kScheduleFormat{"headrace-schedule", 2, "schedule", "\r\n"};

uint32_t positive(Scanner& line) {
  const uint32_t number = line.number();
  require(number != 0, "expected a number from 1 on, found 0");
  return number;
}

void split(Scanner& line, Choice& choice) {
  choice.constraint.rows = positive(line);
  line.expect("x");
  choice.constraint.cols = positive(line);
}

void place(Scanner& line, Choice& choice) {
  choice.first_core = line.number();
  line.expect(":");
  const uint32_t end = line.number();
  require(end > choice.first_core, "the range {}:{} is empty", choice.first_core, end);
  choice.cores = end - choice.first_core;
}

Policy policy_of(Scanner& line) {
  const std::string_view name = line.name("a policy");
  const auto* const policy = std::ranges::find(kPolicies, name);
  require(policy != kPolicies.end(), "there is no policy `{}`; the policies are {}", name,
          fmt::join(kPolicies, ", "));
  return static_cast<Policy>(policy - kPolicies.begin());
}

template <Path kPath>
void route(Scanner& /*line*/, Choice& choice) {
  choice.path = kPath;
  choice.forces_path = true;
}

struct Verb {
  std::string_view name;
  void (*read)(Scanner& line, Choice& choice);
  std::string_view kind = name;
};

constexpr auto kVerbs = std::to_array<Verb>({
    {"split", split},
    {"split_k", [](Scanner& line, Choice& choice) { choice.constraint.parts = positive(line); }},
    {"reorder", [](Scanner& line, Choice& choice) { choice.column = positive(line); }},
    {"pipeline", [](Scanner& line, Choice& choice) { choice.constraint.depth = positive(line); }},
    {"place", place},
    {"multicast",
     [](Scanner& line, Choice& choice) { choice.multicast = line.accept("on") || !line.accept("off"); }},
    {"claim", [](Scanner& /*line*/, Choice& choice) { choice.claimed = true; }},
    {"stage", route<Path::kTiles>, "path"},
    {"store", route<Path::kGlobal>, "path"},
    {"fuse", route<Path::kArena>, "path"},
});

Schedule::Rewrite apply_rewrite(const std::string& text, CompileOptions& options) {
  Scanner line(text);
  Schedule::Rewrite rewrite{.text = text};
  if (const std::string_view word = line.name("a rewrite"); word == "slots") {
    options.slots = positive(line);
  } else if (word == "longest") {
    options.longest_ns = positive(line);
    rewrite.kind = "longest";
  } else if (word == "policy") {
    options.policy = policy_of(line);
    rewrite.kind = "policy";
  } else {
    const auto* const verb = std::ranges::find(kVerbs, word, &Verb::name);
    require(verb != kVerbs.end(), "there is no rewrite `{}`; the rewrites are slots, longest, policy, {}",
            word, fmt::join(std::views::transform(kVerbs, &Verb::name), ", "));
    rewrite.kind = verb->kind;
    rewrite.node = line.name("the name of a node");
    verb->read(line, options.pinned[rewrite.node]);
  }
  if (!line.done()) line.expected("the end of the line");
  return rewrite;
}

}  // namespace

Schedule::Schedule(std::string_view text, std::string source) : source_(std::move(source)) {
  CompileOptions unused;
  uint32_t number = 0;
  try {
    kScheduleFormat.read_lines(text, number, [&](Scanner& line) {
      Rewrite rewrite = apply_rewrite(std::string(std::exchange(line, Scanner("")).rest()), unused);
      rewrite.line = number;
      std::erase_if(rewrites_,
                    [&](const Rewrite& old) { return old.node == rewrite.node && old.kind == rewrite.kind; });
      rewrites_.push_back(std::move(rewrite));
    });
  } catch (const InputError& error) {
    refuse("{}:{}: {}", source_, number, error.what());
  }
}

std::string Schedule::text_of(const std::vector<std::string>& rewrites) {
  return fmt::format("{}{}\n", kScheduleFormat.first_line(), fmt::join(rewrites, "\n"));
}

CompileOptions Schedule::applied_to(CompileOptions options, size_t count) const {
  for (size_t i = 0; i < std::min(count, rewrites_.size()); ++i) apply_rewrite(rewrites_[i].text, options);
  return options;
}

void Schedule::refuse_rewrite(const Rewrite& rewrite, std::string_view reason) const {
  refuse("{}:{}: `{}`: {}", source_, rewrite.line, rewrite.text, reason);
}

void Schedule::require_nodes(const Graph& graph) const {
  std::set<std::string> names;
  for (const Node& node : graph.nodes()) names.insert(node.name);
  for (const Rewrite& rewrite : rewrites_) {
    if (rewrite.node.empty() || names.contains(rewrite.node)) continue;
    refuse_rewrite(rewrite, fmt::format("the graph has no `{}`; its nodes are {}", rewrite.node,
                                        fmt::join(names, ", ")));
  }
}

Program Schedule::compile(const Graph& graph, const Machine& machine, const CompileOptions& options,
                          CompileReport* report) const {
  require_nodes(graph);
  // On failure, drop rewrites from the end until the rest compile. The last one dropped is at fault.
  std::string reason;
  for (size_t count = rewrites_.size();; --count) {
    try {
      Program program = headrace::compile(graph, machine, applied_to(options, count), report);
      if (count == rewrites_.size()) return program;
    } catch (const InputError& error) {
      if (count == 0) throw;
      reason = error.what();
      continue;
    } catch (const DeviceError& error) {  // the checker's refusal
      if (count == 0) throw;
      reason = error.what();
      continue;
    }
    refuse_rewrite(rewrites_[count], reason);
  }
}

}  // namespace headrace
