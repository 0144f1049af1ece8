// The `require` and `node` lines of the text form.
#pragma once

#include <cstdint>
#include <string>

#include "isa/program.h"
#include "isa/text_parse_uop.h"

namespace headrace {

std::string precondition_text(const Program& program, const Precondition& precondition);
std::string node_text(const Program& program, uint32_t number);

/// These read the rest of a line, after its first word.
Precondition parse_precondition(Scanner& line, const Program& program, const Names& names);
NodeDecl parse_node(Scanner& line, const Program& program, const Names& names);

}  // namespace headrace
