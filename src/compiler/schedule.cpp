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

constexpr std::string_view kScheduleMagic = "headrace-schedule";
constexpr uint32_t kScheduleVersion = 2;  // each only adds rewrites

uint32_t positive(Scanner& line) {
  const uint32_t number = line.number();
  require(number != 0, "expected a number from 1 on, found 0");
  return number;
}

void split(Scanner& line, Choice& choice) {
  choice.wish.rows = positive(line);
  line.expect("x");
  choice.wish.cols = positive(line);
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
  choice.insists = true;
}

struct Verb {
  std::string_view name;
  void (*read)(Scanner& line, Choice& choice);
  std::string_view kind = name;
};

constexpr auto kVerbs = std::to_array<Verb>({
    {"split", split},
    {"split_k", [](Scanner& line, Choice& choice) { choice.wish.parts = positive(line); }},
    {"reorder", [](Scanner& line, Choice& choice) { choice.column = positive(line); }},
    {"pipeline", [](Scanner& line, Choice& choice) { choice.wish.depth = positive(line); }},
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

std::string trimmed(std::string_view line) {
  line = line.substr(0, line.find('#'));
  const size_t first = line.find_first_not_of(" \t");
  return first == std::string_view::npos
             ? ""
             : std::string(line.substr(first, line.find_last_not_of(" \t") + 1 - first));
}

void read_version(std::string_view text) {
  Scanner line(text);
  if (!line.accept(kScheduleMagic)) line.expected(fmt::format("`{} {}`", kScheduleMagic, kScheduleVersion));
  const uint32_t version = line.number();
  require(version >= 1 && version <= kScheduleVersion,
          "this is a version {} schedule, and only versions 1 to {} can be read", version, kScheduleVersion);
  if (!line.done()) line.expected("the end of the line");
}

}  // namespace

Schedule::Schedule(std::string_view text, std::string source) : source_(std::move(source)) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  CompileOptions unused;
  uint32_t number = 0;
  try {
    for (size_t start = 0; start <= text.size();) {
      const size_t end = std::min(text.find_first_of("\r\n", start), text.size());
      const std::string line = trimmed(text.substr(start, end - start));
      start = end + (text.substr(end).starts_with("\r\n") ? 2 : 1);
      if (++number == 1) read_version(line);
      if (number == 1 || line.empty()) continue;
      Rewrite rewrite = apply_rewrite(line, unused);
      rewrite.line = number;
      std::erase_if(rewrites_,
                    [&](const Rewrite& old) { return old.node == rewrite.node && old.kind == rewrite.kind; });
      rewrites_.push_back(std::move(rewrite));
    }
  } catch (const InputError& error) {
    refuse("{}:{}: {}", source_, number, error.what());
  }
}

std::string Schedule::text_of(const std::vector<std::string>& rewrites) {
  return fmt::format("{} {}\n{}\n", kScheduleMagic, kScheduleVersion, fmt::join(rewrites, "\n"));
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
  // The rewrite at fault is the one after the most that can be compiled.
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
