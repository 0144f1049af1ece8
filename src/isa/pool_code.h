// How the µops of pooled tasks are numbered as they run.
#pragma once

#include <cstdint>

namespace headrace {

/// The pc of a task's µop is this plus its place in Pools::code.
constexpr uint32_t kFirstTaskPc = 1 << 30;

/// In place of a task's pc: the pool has none left.
constexpr uint32_t kNoTask = 0;

}  // namespace headrace
