// The text form of a program, which reads back to the same words.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "isa/program.h"
#include "isa/validate.h"

namespace headrace {

std::string to_text(const Program& program);

/// One µop's line, without indentation.
std::string to_text(const Program& program, const Uop& uop);

/// The line of each µop and declaration.
using Lines = std::map<Site, uint32_t>;

/// Reads and validates a program. Throws InputError, with a message that starts `source:line:`.
Program parse_program(std::string_view text, std::string_view source, Lines* lines = nullptr);

}  // namespace headrace
