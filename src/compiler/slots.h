#pragma once

#include <vector>

#include "compiler/flows.h"

namespace headrace::compiler {

/// A section of a core's program, in pieces that belong to one task each.
using Section = std::vector<std::vector<Uop>>;

/// Merges the memory µops of each core's streams into one section, which cannot deadlock.
///
/// A control unit allocates in program order, so a long run of tiles holds up all that comes after it. The
/// merge lets the other stream's shorter loads and its stores go first. Those of a later stage are *parked*:
/// they may depend on what they have passed, and hold their slots, queue entries and room at the units until
/// that is done. So the pass elaborates what is parked, and where one more µop would over-allocate, it puts
/// the earlier stage's loads and stores ahead of it. Whatever is not parked depends only on what is ahead of
/// it, and finds a slot. The tasks of a split core keep their order, since only one stream has slots.
std::vector<Section> order_for_slots(const std::vector<TaskCode>& codes, const Program& program,
                                     const Machine& machine);

}  // namespace headrace::compiler
