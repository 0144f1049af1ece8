// An overlaid tensor holds one plane at a time.
#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "check/clock.h"
#include "check/step.h"

namespace headrace::check {

/// Proves that each store to a plane follows every access to the plane before it, and that none comes later.
/// The planes can then be treated as if they were apart.
class Overlay {
 public:
  void access(Step& step, const Event& event, const Clock& clock);

 private:
  /// The latest load and the latest store of each core, which speak for its earlier ones.
  using Latest = std::map<std::pair<uint16_t, bool>, const Event*>;

  std::set<uint32_t> used_;
  uint32_t plane_ = UINT32_MAX;
  Latest current_, previous_;
  const Event* first_ = nullptr;  // of the current plane
};

}  // namespace headrace::check
