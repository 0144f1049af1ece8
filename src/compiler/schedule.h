// Schedules: rewrites that steer the compiler, as text. docs/schedules.md defines them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "compiler/compile.h"

namespace headrace {

class Schedule {
 public:
  /// With no rewrites, all is left to the compiler.
  Schedule() = default;

  /// Throws InputError, with a message that starts `source:line:`.
  Schedule(std::string_view text, std::string source);

  /// A whole file that has these rewrites.
  static std::string text_of(const std::vector<std::string>& rewrites);

  /// `options` after the first `count` rewrites.
  CompileOptions applied_to(CompileOptions options, size_t count = SIZE_MAX) const;

  /// Throws InputError if a rewrite names a node that the graph lacks.
  void require_nodes(const Graph& graph) const;

  /// As compile(). Throws InputError, with the rewrite and the reason, if one is illegal or does not fit.
  Program compile(const Graph& graph, const Machine& machine, const CompileOptions& options,
                  CompileReport* report = nullptr) const;

  struct Rewrite {
    uint32_t line = 0;
    std::string text;
    std::string node;       // or empty, if it is for the whole program
    std::string_view kind;  // a later rewrite of the same kind and node replaces it
  };

 private:
  [[noreturn]] void refuse_rewrite(const Rewrite& rewrite, std::string_view reason) const;

  std::string source_;
  std::vector<Rewrite> rewrites_;
};

}  // namespace headrace
