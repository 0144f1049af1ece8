// Global memory: for each plane that the program stores to, the regions written and read in the step.
//
// Nothing needs to be carried into the next step. Its stores, and its loads of these planes, wait for this
// one to close; and this one's loads are proved to be over by then.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "check/clock.h"
#include "check/overlay.h"
#include "check/values.h"

namespace headrace::check {

/// Notes a fault for each access that is not ordered after those that it conflicts with.
class Planes {
 public:
  Planes(Step& step, const Values& values) : step_(step), values_(values) {}

  /// For an indexed load, the piece is that of all the plane's rows.
  Piece read(const Event& load, const Clock& clock);
  /// The rows of its table that an indexed µop reads.
  Piece read_index(const Event& event, const Clock& clock);
  void write(const Event& store, const Clock& clock, const Piece& piece);

  /// Whether every word of a load.handoff's region has been stored.
  bool is_handed_off(const Event& load);

 private:
  struct Use {
    Rect rect;  // with all rows, if they are indexed
    bool is_indexed = false;
    Piece piece;  // of a write
    const Event* event = nullptr;
    /// The table of distinct rows that a store goes through, or one that a precondition keeps off a
    /// load.pages. Among the uses with one such table, only two stores can meet.
    uint16_t slots = kNone;

    /// The same as `rect`, but for a store through `slots` its rows are those of that table.
    Rect key() const;
  };

  /// A search looks only at the bands of rows that are near. In a band, neighbours in time are mostly
  /// neighbours in the plane, so it skips whole groups by their hulls.
  class Uses {
   public:
    void add(const Use& use);
    template <class Visit>
    void for_each_meeting(Step& step, const Rect& rect, const Visit& visit) const;
    /// Takes a region out of the uses that are not indexed.
    void carve(Step& step, const Rect& hole);

   private:
    static constexpr size_t kGroup = 16;
    static constexpr uint32_t kBandRows = kPanelRows;

    struct Band {
      std::vector<Use> uses;
      std::vector<Rect> hulls;
    };

    std::map<uint32_t, Band> bands_;  // a use is in the band of its first row
    Band tall_;                       // unless it has more rows than a band
  };

  using UsesBySlots = std::map<uint16_t, Uses>;

  struct Plane {
    UsesBySlots writes, reads;  // the writes that are not indexed are disjoint
  };

  /// Visits at least the uses of `others` that may meet `use`. `are_stores` says that both sides are stores.
  template <class Visit>
  void for_each_near(const UsesBySlots& others, const Use& use, bool are_stores, const Visit& visit);

  Use use_of(const Event& event) const;
  bool may_meet(const Use& write, const Use& other) const;
  Piece read(uint16_t tensor, uint32_t number, const Use& use, const Clock& clock);
  void expect_over_by_closing(const Event& event, uint16_t tensor);
  void race(uint16_t tensor, uint32_t number, const Use& earlier, bool earlier_writes, const Use& later,
            bool later_writes);

  Step& step_;
  const Values& values_;
  std::map<uint16_t, Overlay> overlays_;                          // by tensor
  std::map<std::tuple<uint16_t, uint32_t, bool>, Plane> planes_;  // by tensor, plane and `next`
};

}  // namespace headrace::check
