#pragma once

#include <cstdint>
#include <map>
#include <string_view>

#include "isa/program.h"
#include "isa/text_scanner.h"

namespace headrace {

/// The ids of what a program has declared, by name.
struct Names {
  using Ids = std::map<std::string_view, uint16_t>;
  Ids tensors, dependencies;
};

/// Reads the rest of a µop's line, after its mnemonic.
Uop parse_uop(Opcode opcode, Scanner& line, const Program& program, const Names& names);

}  // namespace headrace
