#include "check/overlay.h"

#include <utility>

namespace headrace::check {
namespace {

void race(Step& step, const Event& earlier, const Event& later) {
  const auto role = [](const Event& event) {
    return fmt::format("{} plane {}", event.is_store() ? "writes" : "reads", event.plane);
  };
  step.note({Rule::kRace,
             fmt::format(
                 "the planes of `{}` are overlaid, so all use of one must be over before the next is stored",
                 step.tensor_of(later).name),
             {{&earlier, role(earlier)}, {&later, role(later)}}});
}

}  // namespace

void Overlay::access(Step& step, const Event& event, const Clock& clock) {
  if (event.plane != plane_) {
    if (!used_.insert(event.plane).second) return race(step, *first_, event);
    plane_ = event.plane;
    previous_ = std::exchange(current_, {});
    first_ = &event;
  }
  const Event*& latest = current_[{event.core, event.is_store()}];
  if (latest == nullptr || latest->time < event.time) latest = &event;
  if (!event.is_store()) return;

  step.spend(previous_.size());
  for (const auto& [key, earlier] : previous_) {
    if (!(earlier->is_store() ? clock.sees(*earlier) : clock.follows(*earlier))) race(step, *earlier, event);
  }
}

}  // namespace headrace::check
