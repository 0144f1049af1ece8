#pragma once

#include <cstdint>
#include <map>
#include <string_view>

#include "isa/registry.h"
#include "isa/text_scanner.h"

namespace headrace {

/// The ids of what a program has declared, by name.
struct Names {
  using Ids = std::map<std::string_view, uint16_t>;
  Ids tensors, dependencies;
};

/// Null unless `word` starts a µop. After `apply` or `store.via`, it reads the operator's name too.
const OpcodeInfo* parse_mnemonic(std::string_view word, Scanner& line);

/// Reads the rest of a µop's line, after its mnemonic.
Uop parse_uop(Opcode opcode, Scanner& line, const Program& program, const Names& names);

}  // namespace headrace
