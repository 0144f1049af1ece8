// The analysis, on steps whose answers were worked out from their times.
#include <gmock/gmock.h>

#include <random>

#include "headrace/error.h"
#include "runtime/rig.h"
#include "trace/picture.h"
#include "trace/summary.h"
#include "trace/synthetic.h"
#include "trace/tiles.h"

namespace headrace::trace {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Pair;
using testing::ThrowsMessage;
using enum HopKind;

std::vector<std::pair<HopKind, Nanos>> hop_ends(const Timeline& timeline) {
  std::vector<std::pair<HopKind, Nanos>> ends;
  for (const Hop& hop : critical_path(timeline)) ends.emplace_back(hop.kind, hop.time.end);
  return ends;
}

TEST(Analysis, FollowsTheCriticalPath) {
  using End = std::pair<HopKind, Nanos>;
  const std::vector<End> expected{{kDispatch, 100}, {kOperand, 1000}, {kCompute, 2200}, {kStore, 2300},
                                  {kFlight, 3000},  {kOperand, 3100}, {kCompute, 3500}, {kStore, 3600}};
  EXPECT_EQ(hop_ends(Timeline(synthetic())), expected);
}

TEST(Analysis, FollowsAWaitForASlot) {
  // The last slot is freed late, which holds up the dispatch of the store.
  Recording recording = synthetic();
  recording.step.units[kControlUnit][1].finish = 2205;
  recording.step.units[kControlUnit][2] = {.pc = 2, .issue = 2210, .ready = 2220, .finish = 2220};
  recording.step.units[kFirstStoreUnit][0].issue = 2230;
  const auto ends = hop_ends(Timeline(std::move(recording)));
  EXPECT_THAT(std::vector(ends.begin() + 2, ends.begin() + 5),
              ElementsAre(Pair(kCompute, 2200), Pair(kDispatch, 2250), Pair(kStore, 2300)));
}

TEST(Analysis, SumsEachOperator) {
  const Summary summary = summarise(Timeline(synthetic()));
  // name, streams, bytes, streaming, starved, computing, waiting, for whom, path, memory idle
  EXPECT_THAT(summary.operators,
              ElementsAre(FieldsAre("h", 1, 4096, 1200, 300, 0, 1000, ElementsAre(Pair("load x", 1000)),
                                    ElementsAre(1200, 100, 0, 900, 0, 100), 1900),
                          FieldsAre("y", 1, 0, 0, 0, 400, 3100, ElementsAre(Pair("h", 3100)),
                                    ElementsAre(400, 100, 700, 100, 0, 0), 1300)));
  EXPECT_THAT(summary.hops,
              ElementsAre(FieldsAre("matvec w", 1, 1200), FieldsAre("operand to compute", 2, 1000),
                          FieldsAre("flight to the poller", 1, 700), FieldsAre("add", 1, 400),
                          FieldsAre("store", 2, 200), FieldsAre("dispatch", 1, 100)));
  EXPECT_EQ(summary.memory_idle, 3200);
}

TEST(Analysis, RequestsEachTileWhenItsSlotIsFree) {
  const Timeline timeline(synthetic());
  EXPECT_THAT(timeline.tile_requests(), ElementsAre(FieldsAre(40, 1024), FieldsAre(50, 1024),
                                                    FieldsAre(1300, 1024), FieldsAre(1600, 1024)));
  EXPECT_THAT(memory_idle(timeline),
              ElementsAre(Interval{0, 40}, Interval{240, 1300}, Interval{1400, 1600}, Interval{1700, 3600}));
}

TEST(Analysis, IsTheSameWhereTheClockWraps) {
  const std::string expected = to_text(Timeline(synthetic()));
  EXPECT_THAT(expected, HasSubstr("memory idle  3.2 µs, 89% of the step"));
  for (const uint32_t epoch : {UINT32_MAX - 2000, INT32_MAX - 2000U}) {
    EXPECT_EQ(to_text(Timeline(synthetic(epoch))), expected);
  }
}

TEST(Analysis, StartsALaterStepAtTheFirstSignThatTheOneBeforeHasClosed) {
  Recording recording = synthetic();
  recording.step.step = 5;
  const Timeline timeline(std::move(recording));
  EXPECT_EQ(timeline.length(), 3600 - 20);  // the handoff's poll began then
  EXPECT_EQ(timeline.unit(0, kControlUnit)[0].issue, -20);
}

TEST(Analysis, TakesTheLastStoreThatMeetsAHandoffsRegion) {
  Recording recording{.program = program_of(R"(
arena_bytes 64
handoff h f32[2, 1, 12] copies=2
core 0
memory
  store.handoff h[0, :, 0:4] from=f32@0
  store.handoff h[0, :, 4:8] from=f32@0
  store.handoff h[0, :, 8:12] from=f32@0
  store.handoff h[1, :, 4:8] from=f32@0
  load.handoff h[0, :, 0:8] to=f32@0 send
)")};
  recording.step.units.resize(kUnitsPerCore);
  recording.step.units[kFirstStoreUnit] = {
      {.pc = 0, .finish = 1},
      {.pc = 1, .col = 4, .issue = 1, .ready = 1, .finish = 2},
      {.pc = 2, .col = 8, .issue = 2, .ready = 2, .finish = 3},
      {.pc = 3, .plane = 1, .col = 4, .issue = 3, .ready = 3, .finish = 4}};
  recording.step.units[kFirstLoadUnit] = {{.pc = 4, .entries = 1, .finish = 5}};
  const Timeline timeline(std::move(recording));
  EXPECT_EQ(timeline.unit(0, kFirstLoadUnit)[0].source, &timeline.unit(0, kFirstStoreUnit)[1]);
}

TEST(Analysis, FindsLayersByTheirPlanes) {
  const Timeline timeline(synthetic());
  EXPECT_EQ(timeline.layers(0, 1), (Interval{0, 2300}));
  EXPECT_EQ(timeline.layers(1, 2), (Interval{2300, 3600}));
  EXPECT_THAT([&] { timeline.layers(1, 3); }, ThrowsMessage<InputError>(HasSubstr("has 2 layers")));
}

TEST(Analysis, CoversTheStepWhateverTheTimes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    Recording recording = synthetic();
    recording.step.step = trial % 2;
    for (std::vector<TraceEvent>& events : recording.step.units) {
      if (!events.empty() && random() % 8 == 0) events.pop_back();
      uint32_t time = 0;
      for (TraceEvent& event : events) {
        for (uint32_t* field : {&event.issue, &event.ready, &event.finish})
          *field = time += random() % 3 * 500;
      }
    }
    const Timeline timeline(std::move(recording));
    Nanos now = 0;
    for (const Hop& hop : critical_path(timeline)) {
      ASSERT_EQ(hop.time.begin, now);
      ASSERT_GT(now = hop.time.end, hop.time.begin);
    }
    ASSERT_EQ(now, timeline.length());
    ASSERT_LE(summarise(timeline).memory_idle, timeline.length());
  }
}

TEST(Picture, HasEachStateWhereItsTimeIs) {
  // 860 pixels from x = 84, at 2 ns each. The cores' rows are at y = 96 and 120.
  const std::string svg = draw(Timeline(synthetic()), {1880, 3600});
  EXPECT_THAT(svg, HasSubstr(R"(d="m84 96h160")"));    // core 0 streams until 2200
  EXPECT_THAT(svg, HasSubstr(R"(d="m84 120h610")"));   // core 1 waits until 3100
  EXPECT_THAT(svg, HasSubstr(R"(d="m694 120h200")"));  // and computes until 3500
  EXPECT_THAT(svg, Not(HasSubstr("<card>")));
}

TEST(Picture, NeedsAWindowThatMeetsTheStep) {
  EXPECT_THAT([] { draw(Timeline(synthetic()), {3600, 4000}); },
              ThrowsMessage<InputError>(HasSubstr("from 0 to 3.6 µs")));
}

}  // namespace
}  // namespace headrace::trace
