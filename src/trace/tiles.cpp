#include "trace/tiles.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "isa/address.h"
#include "isa/require.h"

namespace headrace::trace {
namespace {

constexpr uint64_t kMaxTiles = 1 << 26;  // a terabyte in a step

struct Release {
  const Span* by = nullptr;
  Nanos time = 0;
};

/// `part` / `whole` of a time.
Nanos share(Nanos time, uint64_t part, uint64_t whole) {
  return std::llround(static_cast<double>(time) * static_cast<double>(part) / static_cast<double>(whole));
}

Release release_of(std::span<const Span> computes, uint64_t entry) {
  const auto taker = std::ranges::upper_bound(
      computes, entry, {}, [](const Span& compute) { return compute.first_entry + compute.event->entries; });
  if (taker == computes.end()) return {};
  const uint64_t first_tile = taker->first_entry + taker->uop->recv;
  if (entry < first_tile) return {&*taker, taker->ready};
  const uint64_t tiles = taker->event->entries - taker->uop->recv;
  return {&*taker, taker->start + share(taker->finish - taker->start, entry - first_tile + 1, tiles)};
}

void replay_core(const Program& program, std::span<std::vector<Span>> units,
                 std::vector<TileRequest>& requests) {
  std::vector<const Span*> loads(units[kControlUnit].size());  // by dispatch
  for (uint32_t unit = kFirstLoadUnit; unit < kFirstStoreUnit; ++unit) {
    for (const Span& load : units[unit]) {
      if (load.dispatch != nullptr) loads[load.dispatch - units[kControlUnit].data()] = &load;
    }
  }

  std::deque<Release> slots(program.slots);  // in the order in which they were handed out
  for (size_t i = 0; i < loads.size(); ++i) {
    if (loads[i] == nullptr || !takes_slots(loads[i]->uop->opcode) || loads[i]->event->entries == 0) continue;
    const Span& load = *loads[i];
    Span& dispatch = units[kControlUnit][i];
    const uint32_t tiles = load.event->entries;
    require(requests.size() + tiles <= kMaxTiles, "the step loads more tiles than the limit of {}",
            kMaxTiles);

    const auto bytes = static_cast<uint32_t>(tile_bytes(program, load) / tiles);
    const Nanos pace = std::max<Nanos>(load.finish - load.ready - load.event->stalled, 0) / tiles;
    Nanos time = load.ready - pace;
    for (uint32_t tile = 0; tile < tiles; ++tile) {
      const Release freed = slots.front();
      slots.pop_front();
      slots.push_back(release_of(units[kFirstComputeUnit + load.uop->stream], load.first_entry + tile));
      time += pace;
      if (freed.by != nullptr) {
        time = std::max(time, freed.time);
        if (freed.time > dispatch.ready) dispatch.source = freed.by;
      }
      requests.push_back({std::min(time, load.finish), bytes});
    }
  }
}

}  // namespace

std::vector<TileRequest> replay_tiles(const Program& program, std::span<std::vector<Span>> units) {
  std::vector<TileRequest> requests;
  for (size_t first = 0; first < units.size(); first += kUnitsPerCore) {
    replay_core(program, units.subspan(first, kUnitsPerCore), requests);
  }
  std::ranges::stable_sort(requests, {}, &TileRequest::time);
  return requests;
}

uint64_t tile_bytes(const Program& program, const Span& load) {
  if (load.kind() != UopKind::kLoad || !takes_slots(load.uop->opcode)) return 0;
  const MemoryFields& fields = load.uop->memory;
  const TensorDecl& tensor = program.tensors[fields.tensor];
  const uint64_t regions =
      load.uop->opcode == Opcode::kLoadPages ? load.event->entries / tiles_per_page(fields, tensor.tile) : 1;
  return tensor.layout.bytes_in(regions * fields.rows, fields.cols);
}

std::vector<Interval> memory_idle(const Timeline& timeline) {
  // Steps repeat, so requests made before this step's start stand for the next step's, made before its end.
  std::vector<TileRequest> requests = timeline.tile_requests();
  for (TileRequest& request : requests) {
    if (request.time < 0) request.time = std::max<Nanos>(request.time + timeline.length(), 0);
  }
  std::ranges::stable_sort(requests, {}, &TileRequest::time);
  requests.push_back({timeline.length(), 0});

  std::vector<Interval> idle;
  double drained = 0;  // a tile takes only a few nanoseconds, so this is not rounded
  for (const TileRequest& request : requests) {
    const auto time = static_cast<double>(request.time);
    if (drained + 0.5 < time) idle.push_back({std::llround(drained), request.time});
    drained = std::max(drained, time) + request.bytes / timeline.recording().read_ceiling;
  }
  return idle;
}

Nanos coverage(std::span<const Interval> intervals, Interval window) {
  Nanos covered = 0;
  for (auto next = std::ranges::upper_bound(intervals, window.begin, {}, &Interval::end);
       next != intervals.end() && next->begin < window.end; ++next) {
    covered += std::min(next->end, window.end) - std::max(next->begin, window.begin);
  }
  return covered;
}

}  // namespace headrace::trace
