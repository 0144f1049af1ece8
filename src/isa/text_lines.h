// The readers and printers of single lines of the text form.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "isa/program.h"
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

// The `require` and `node` lines of the text form.

std::string precondition_text(const Program& program, const Precondition& precondition);
std::string node_text(const Program& program, uint32_t number);

/// These read the rest of a line, after its first word.
Precondition parse_precondition(Scanner& line, const Program& program, const Names& names);
NodeDecl parse_node(Scanner& line, const Program& program, const Names& names);

}  // namespace headrace
