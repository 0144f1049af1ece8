#pragma once

#include <string_view>

#include "isa/program.h"

namespace headrace {

/// The rules of validate() that concern a µop without its neighbours. The program's declarations must
/// be valid already.
void validate_uop(const Program& program, const Uop& uop);

/// Throws InputError unless the text form can hold the name.
void validate_name(std::string_view name);

/// These throw InputError if there is no such tensor, or it cannot serve as a table.
const TensorDecl& tensor_at(const Program& program, uint32_t id);
const TensorDecl& table_at(const Program& program, uint32_t id);

}  // namespace headrace
