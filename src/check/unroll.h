#pragma once

#include "check/step.h"

namespace headrace::check {

/// Runs the control µops of every section, in the tables' current case, and lists the other µops as events.
/// Proves that every address and index is in bounds and aligned.
void unroll(Step& step);

/// A register's value, for which the proof may have to split into cases.
int32_t value_of(Step& step, const Event& user, Term term);

}  // namespace headrace::check
