// When each tile was requested, and so when memory had nothing to do.
//
// An event covers a whole run of tiles, so these are estimates. They assume that a compute µop frees its
// slots at an even pace, and that a load requests each tile once its slot is free, but no faster than its
// mean pace while not stalled.
#pragma once

#include <span>
#include <vector>

#include "trace/timeline.h"

namespace headrace::trace {

/// For Timeline. Also sets the `source` of the control unit's spans.
std::vector<TileRequest> replay_tiles(const Program& program, std::span<std::vector<Span>> units);

/// The bytes that a load brings into slots.
uint64_t tile_bytes(const Program& program, const Span& load);

/// The intervals in which memory would be idle, if it served the requests in order at the read ceiling.
std::vector<Interval> memory_idle(const Timeline& timeline);

/// How much of `window` is covered by intervals that are disjoint and in order.
Nanos coverage(std::span<const Interval> intervals, Interval window);

}  // namespace headrace::trace
