#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "compiler/options.h"
#include "graph/graph.h"
#include "isa/machine.h"
#include "isa/program.h"

namespace headrace {

constexpr std::array<std::string_view, 13> kPasses{"rewrite",   "fuse",  "tile",    "place", "hoist",
                                                   "bind",      "claim", "overlay", "flows", "prune",
                                                   "multicast", "slots", "encode"};

/// What the compiler has to say to a person.
struct CompileReport {
  std::string dump_after;  // one of kPasses, or empty

  // Filled in by compile().
  std::string dump;
  std::string explanation;
  std::string sharing;      // the policy that was followed, and its shares
  double timetable_ns = 0;  // of a step, by the model that policies are compared with
};

/// A program with the graph's meaning. Its input and output tensors are the graph's, under the same
/// names. Throws InputError, naming the operator, if the graph cannot fit the machine; and
/// DeviceError, with the counterexample, if the checker refuses the result.
Program compile(const Graph& graph, const Machine& machine, const CompileOptions& options = {},
                CompileReport* report = nullptr);

/// The nanoseconds that a step is expected to take under the policy `stages`, if its runs of pages hold
/// `positions`, or else as many as it is compiled for.
double predict(const Graph& graph, const Machine& machine, const CompileOptions& options = {},
               std::optional<uint32_t> positions = {});

}  // namespace headrace
