#include "isa/describe.h"
#include "ops/general/operators.h"

namespace headrace {

OperatorLibrary built_in_operators() { return describe_library<HEADRACE_GENERAL_OPERATORS>("Headrace"); }

}  // namespace headrace
