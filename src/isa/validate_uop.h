#pragma once

#include "isa/program.h"

namespace headrace {

/// The rules of validate() that concern a µop without its neighbours. The program's declarations must
/// be valid already.
void validate_uop(const Program& program, const Uop& uop);

}  // namespace headrace
