// What each kind of event does to memory, given what its unit knows to have happened.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "check/arena.h"
#include "check/planes.h"
#include "check/values.h"

namespace headrace::check {

/// What a load of tiles hands to its taker.
struct Delivery {
  const Event* load = nullptr;
  Piece tiles, index;
};

/// Each method throws Refused after a race.
class Effects {
 public:
  explicit Effects(Step& step);

  Delivery load(Event& event, const Clock& clock);
  /// `clock` is that of the µop's start: a handler may touch its places before its first tile lands.
  void compute(Event& event, const Clock& clock, std::span<const Delivery> deliveries);
  /// A store reads its index before it has its token.
  void store(Event& event, const Clock& before_token, const Clock& clock);

  bool is_handed_off(const Event& load) { return planes_.is_handed_off(load); }

  /// Every core has got to a claim.
  void open_pool();
  /// A pooled task is over.
  void end_task();

  /// Once every event has had its effect. Throws Refused if there was any fault.
  void finish();

 private:
  /// What a store operator makes of a piece.
  Piece stored_via(const Event& store, const Piece& piece);
  /// The proof runs one pooled task at a time, so they have the last in turn.
  Arena& arena_of(const Event& event) { return arenas_[std::min<size_t>(event.core, arenas_.size() - 1)]; }
  void bound_index(const Event& load, const Piece& index);
  void stop_at_race() const;

  Step& step_;
  Values values_;
  Planes planes_;
  std::vector<Arena> arenas_;
  Territories territories_;
  std::map<const Event*, Piece> given_;  // as tiles that are not yet stored, by the compute µop
};

}  // namespace headrace::check
