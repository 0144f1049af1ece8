// An overlaid tensor holds one plane at a time.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "check/clock.h"
#include "check/step.h"

namespace headrace::check {

/// Proves that each store to a plane follows every access to the plane before it, and that none comes later.
/// The planes can then be treated as if they were apart.
class Overlay {
 public:
  /// A load may use the tensor as its index.
  void access(Step& step, uint16_t tensor, uint32_t plane, const Event& event, const Clock& clock);

 private:
  struct Uses {
    /// The latest load and the latest store of each stream of each core, which stand for the earlier ones,
    /// since a stream runs in order.
    std::map<std::tuple<uint32_t, uint8_t, bool>, const Event*> latest;
    std::vector<const Event*> pooled;
    NumberSet tasks;  // the pooled tasks among them
  };

  std::set<uint32_t> used_;
  uint32_t plane_ = UINT32_MAX;
  Uses current_, previous_;
  const Event* first_ = nullptr;  // of the current plane
};

}  // namespace headrace::check
