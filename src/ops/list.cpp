#include "ops/list.h"

#include "ops/describe.h"

namespace headrace {

OperatorLibrary built_in_operators() { return ops::completed(ops::describe("Headrace", ops::BuiltIn{})); }

}  // namespace headrace
