// A step's events, with all that is needed to make sense of them on another machine.
#pragma once

#include <cstdint>
#include <string>

#include "isa/program.h"
#include "runtime/trace.h"

namespace headrace::trace {

struct Recording {
  std::string device;       // its id and name, for a person
  double read_ceiling = 1;  // bytes a nanosecond, which is GB/s
  Program program;
  StepTrace step;
};

/// A value for LoadOptions::trace_events. It is enough unless a loop that a register bounds runs more
/// than 64 times, or a unit runs more µops than a GPU should find room for.
uint32_t events_per_unit(const Program& program);

}  // namespace headrace::trace
