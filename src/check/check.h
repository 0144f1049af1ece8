// The checker: a proof that a program is right in every interleaving, for every table that meets its
// preconditions. It reads the encoded program and nothing else. docs/checker.md gives the argument.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "isa/program.h"
#include "isa/text.h"

namespace headrace {

enum class Rule : uint8_t {
  kBounds,     // an access may leave its tensor, or be misaligned
  kBalance,    // sends, receives, signals or handoffs do not match
  kDeadlock,   // units wait for each other in a cycle
  kRace,       // nothing orders two accesses, of which one writes
  kUndefined,  // a read sees something that the step has not written
  kMeaning,    // the program does not compute its graph
  kUnproved,   // the program may be right, but is beyond the checker
};

/// A counterexample.
struct Finding {
  struct Note {
    Site site;         // of a µop
    std::string role;  // what it works on, and its part in the fault
  };

  Rule rule = Rule::kUnproved;
  std::string message;
  std::vector<Note> notes;
};

/// Nothing, if the program is right. Throws InputError if it is not valid. `check_interrupt` is called
/// every few milliseconds, and may throw to end the check.
std::optional<Finding> check_program(const Program& program,
                                     const std::function<void()>& check_interrupt = {});

/// A report for people. It gives `source:line` for each µop that `lines` has.
std::string to_text(const Program& program, const Finding& finding, std::string_view source = {},
                    const Lines& lines = {});

}  // namespace headrace
