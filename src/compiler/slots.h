#pragma once

#include <vector>

#include "compiler/flows.h"

namespace headrace::compiler {

/// A section of a core's program, in pieces that belong to one task each.
using Section = std::vector<std::vector<Uop>>;

/// Merges the memory µops of each core's streams into one section, which cannot deadlock.
///
/// A control unit allocates in program order, so a long run of tiles delays everything after it. The merge
/// lets the other stream's shorter loads and its stores overtake such a run. µops of a later stage that do so
/// are *parked*: they may depend on what they overtook, and hold slots, queue entries and room at the units
/// until that is done. The pass adds up what is parked, and stops the overtaking before the earlier stage
/// would run short. The tasks of a split core keep their order, since only one of its streams has slots.
std::vector<Section> order_for_slots(const std::vector<TaskCode>& codes, const Program& program,
                                     const Machine& machine);

}  // namespace headrace::compiler
