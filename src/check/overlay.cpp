#include "check/overlay.h"

#include <utility>

namespace headrace::check {
namespace {

void race(Step& step, uint16_t tensor, const Event& earlier, const Event& later) {
  const auto role = [](const Event& event) {
    return fmt::format("{} plane {}", event.is_store() ? "writes" : "reads", event.plane);
  };
  step.note({Rule::kRace,
             fmt::format(
                 "the planes of `{}` are overlaid, so all use of one must be over before the next is stored",
                 step.program.tensors[tensor].name),
             {{&earlier, role(earlier)}, {&later, role(later)}}});
}

}  // namespace

void Overlay::access(Step& step, uint16_t tensor, uint32_t plane, const Event& event, const Clock& clock) {
  if (plane != plane_) {
    if (!used_.insert(plane).second) return race(step, tensor, *first_, event);
    plane_ = plane;
    previous_ = std::exchange(current_, {});
    first_ = &event;
  }
  bool follows_a_store = false;  // an earlier store of the same unit has passed the test below
  if (step.is_pooled(event)) {
    current_.pooled.push_back(&event);
    current_.tasks.add(event.core);
  } else {
    const Event*& latest = current_.latest[{event.core, event.stream, event.is_store()}];
    follows_a_store = latest != nullptr;
    if (latest == nullptr || latest->time < event.time) latest = &event;
  }
  if (!event.is_store() || follows_a_store) return;

  const auto expect_after = [&](const Event* earlier) {
    if (!(earlier->is_store() ? clock.sees(*earlier) : clock.follows(*earlier)))
      race(step, tensor, *earlier, event);
  };
  step.spend(previous_.latest.size() + previous_.tasks.runs());
  for (const auto& [key, earlier] : previous_.latest) expect_after(earlier);
  if (!clock.knows_over(previous_.tasks)) std::ranges::for_each(previous_.pooled, expect_after);
}

}  // namespace headrace::check
