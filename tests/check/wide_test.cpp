// The order of a wide program: multicasts, weaves, the slots that the tensor cores hold, and overlaid planes.
#include <fmt/format.h>

#include "check/edited.h"

namespace headrace {
namespace {

/// Each core has half of the rows, and they share the weights. A step of the product is two panels.
constexpr std::string_view kGemm = R"(headrace-program 3
slots 4
arena_bytes 64
in_flight_bytes 16384
cluster 2
input a bf16[256, 192] tile=128x64
input b bf16[2, 128, 192] tile=128x64
output c f32[256, 128]
node 0 = a[0]
node 1 = b[0]
node 2 = matmul(0, 1) f32[256, 128] name=product to=c
core 0
memory
  load.tiles a[0:128, :] block=128 weave=2 more send
  load.multicast b[0, :, :] block=128 weave=2 flow=1 send
  store.tiles c[0:128, :] recv
compute 0
  matmul rows=128 cols=128 k=192 out=f32 async hold send
core 1
memory
  load.tiles a[128:256, :] block=128 weave=2 more send
  load.multicast b[0, :, :] block=128 weave=2 flow=1 send
  store.tiles c[128:256, :] recv
compute 0
  matmul rows=128 cols=128 k=192 out=f32 async hold send
)";

auto overruns_the_other_core() { return breaks("race", "until the other core has freed its own"); }

TEST(Multicasts, PassIfBothCoresHaveThem) {
  EXPECT_EQ(verdict(kGemm), "passes");
  EXPECT_EQ(verdict(kGemm, {{"flow=1", "flow=3"}}), "passes");
  EXPECT_EQ(verdict(kGemm, {{"load.multicast", "load.tiles"}, {"load.multicast", "load.tiles"}}), "passes");
}

TEST(Multicasts, OfOneCoreAloneDoNotWaitForTheOthersSlots) {
  EXPECT_THAT(verdict(kGemm, {{"load.multicast", "load.tiles"}}), overruns_the_other_core());
  EXPECT_THAT(verdict(kGemm, {{"256, :] block=128 weave=2 more send\n  load.multicast",
                               "256, :] block=128 weave=2 more send\n  load.tiles"}}),
              overruns_the_other_core());
}

TEST(Multicasts, MustBeOfTheSameTiles) {
  EXPECT_THAT(verdict(kGemm, {{"b[0, :, :]", "b[1, :, :]"}}), overruns_the_other_core());
  EXPECT_THAT(verdict(kGemm, {{"load.tiles a", "load.multicast a"}, {"load.tiles a", "load.multicast a"}}),
              overruns_the_other_core());
}

TEST(Multicasts, NeedQueuesThatMatchBeforeAndAfterThem) {
  // A place takes a slot, and so shifts every later tile of its core, in this step or the next.
  const std::string with_place = edited(kGemm, {{"output c", "input p f32[1, 8]\noutput c"}});
  constexpr std::string_view kPlace = "  load p[:, :] to=f32@0 after=1 send\n";
  const auto before = [&](const char* rows) { return fmt::format("{}  load.tiles a[{}", kPlace, rows); };
  const std::string one =
      edited(with_place, {{"  load.tiles a[0:", before("0:")}, {"hold send", "hold recv send"}});
  EXPECT_THAT(verdict(one), overruns_the_other_core());
  EXPECT_EQ(verdict(one, {{"  load.tiles a[128:", before("128:")}, {"hold send", "hold recv send"}}),
            "passes");

  EXPECT_THAT(verdict(with_place, {{"recv\ncompute", fmt::format("recv\n{}compute", kPlace)},
                                   {"core 1", "  copy out=f32@32 a=f32@0 rows=1 cols=8 recv\ncore 1"}}),
              overruns_the_other_core());
}

TEST(Multicasts, NeedResultsOfAsManyPanels) {
  EXPECT_THAT(verdict(kGemm, {{"c[0:128, :]", "c[0:128, 0:64]"}, {"cols=128", "cols=64"}}),
              overruns_the_other_core());
}

/// Core 1's product waits for a store that core 0 does before its own. There is no graph.
constexpr std::string_view kSignalled = R"(headrace-program 3
slots 8
arena_bytes 64
in_flight_bytes 16384
cluster 2
input a bf16[128, 64] tile=128x64
input b bf16[128, 64] tile=128x64
input p f32[1, 8]
output c bf16[256, 128]
scratch t f32[1, 8]
dependency ready
core 0
memory
  load p[:, :] to=f32@0 after=1 send
  load.tiles a[:, :] block=128 weave=2 more send
  load.multicast b[:, :] block=128 weave=2 flow=1 send
  store t[:, :] from=f32@32 signal=ready recv
  store.tiles c[0:128, :] recv
compute 0
  copy out=f32@32 a=f32@0 rows=1 cols=8 recv send
  matmul rows=128 cols=128 k=64 send
core 1
memory
  load p[:, :] to=f32@0 after=1 send
  load.tiles a[:, :] block=128 weave=2 more flow=0 send
  load.multicast b[:, :] block=128 weave=2 wait=ready flow=1 send
  store.tiles c[128:256, :] recv
compute 0
  matmul rows=128 cols=128 k=64 recv send
)";

auto waits_for_the_other_core() {
  return breaks("deadlock", "waits for the other core of its cluster", "waits for the counter `ready`");
}

std::string without_multicasts(std::string_view program) {
  return edited(program, {{"load.multicast", "load.tiles"}, {"load.multicast", "load.tiles"}});
}

TEST(Multicasts, DeadlockIfOneCoreWaitsForTheOthersProduct) {
  EXPECT_EQ(verdict(kSignalled), "passes");
  const std::string late =
      edited(kSignalled, {{" signal=ready", ""}, {"c[0:128, :]", "c[0:128, :] signal=ready"}});
  EXPECT_EQ(verdict(without_multicasts(late)), "passes");
  EXPECT_THAT(verdict(late), waits_for_the_other_core());
}

TEST(Multicasts, DeadlockIfAnotherLoadOfTheirWeaveWaitsLikewise) {
  // The product is longer than the slots, so core 1 must take some of it before core 0 gets the rest.
  const std::string late = edited(kSignalled, {{"slots 8", "slots 2"},
                                               {"a bf16[128, 64]", "a bf16[128, 128]"},
                                               {"b bf16[128, 64]", "b bf16[128, 128]"},
                                               {"k=64", "k=128"},
                                               {"k=64", "k=128"},
                                               {" signal=ready", ""},
                                               {"c[0:128, :]", "c[0:128, :] signal=ready"},
                                               {" wait=ready", ""},
                                               {"flow=0", "wait=ready"}});
  EXPECT_EQ(verdict(without_multicasts(late)), "passes");
  EXPECT_THAT(verdict(late), waits_for_the_other_core());
}

TEST(Multicasts, HoldUpTheirUnitUntilTheOtherCoreHasSlots) {
  // With these behind the multicast, its unit is full, and the control unit never gets to the store.
  const auto with_prefetches = [](uint32_t count) {
    return edited(
        kSignalled,
        {{"  store t", fmt::format("  loop r1, {}\n  prefetch p[:, :] flow=1\n  end\n  store t", count)}});
  };
  EXPECT_EQ(verdict(with_prefetches(kUnitDepth - 1)), "passes");
  EXPECT_EQ(verdict(without_multicasts(with_prefetches(2 * kUnitDepth))), "passes");
  EXPECT_THAT(verdict(with_prefetches(2 * kUnitDepth)), waits_for_the_other_core());
}

TEST(TensorCores, MustHoldTheSlotsThatTheyStillRead) {
  EXPECT_THAT(verdict(kGemm, {{"async hold", "async"}}), breaks("race", "with `async`, the µop needs `hold`",
                                                                "may still be reading it", "may refill it"));
  EXPECT_EQ(verdict(kGemm, {{"async hold", "hold"}}), "passes");
  EXPECT_EQ(verdict(kGemm, {{" async hold", ""}}), "passes");
}

TEST(TensorCores, NeedSlotsForAllThatTheyHold) {
  EXPECT_THAT(verdict(kGemm, {{"slots 4", "slots 3"}}),
              breaks("deadlock", "holds 4 tiles at once, but there are 3 slots"));
  const std::string in_step = edited(kGemm, {{" async hold", ""}, {" async hold", ""}});
  EXPECT_EQ(verdict(in_step, {{"slots 4", "slots 2"}}), "passes");
  EXPECT_THAT(verdict(in_step, {{"slots 4", "slots 1"}}), breaks("deadlock", "holds 2 tiles at once"));
}

TEST(Weaves, MustHaveTheLoadsThatTheirUopTakes) {
  const std::string alone = without_multicasts(kGemm);
  EXPECT_THAT(verdict(alone, {{" weave=2 more", ""}, {" weave=2", ""}}),
              breaks("unbalanced", "takes a load with `weave=2`, but this has 0"));
  EXPECT_THAT(verdict(alone, {{"weave=2 more send",
                               "weave=3 more send\nload.tiles b[1, :, :] block=128 weave=3 more flow=2 send"},
                              {"weave=2", "weave=3"}}),
              breaks("unbalanced", "`weave=2`, but this has 3"));
  EXPECT_THAT(verdict(alone, {{"k=192", "k=128"}}),
              breaks("unbalanced", "sends more tiles than the µop takes"));
  EXPECT_THAT(verdict(alone, {{"k=192", "k=200"}}), breaks("unbalanced", "outside the load's region"));
  EXPECT_THAT(verdict(alone, {{"k=192", "k=192 type=f32"}}),
              breaks("unbalanced", "takes f32 tiles of 128x32"));
  EXPECT_THAT(verdict(alone, {{"b[0, :, :]", "a[0:128, :]"}, {"a[0:128, :]", "b[0, :, :]"}}),
              breaks("wrong result"));
}

TEST(Panels, GoToAStoreOfTheirShapeAndType) {
  const auto is_another =
      breaks("unbalanced", "[128, 128] to a `store.tiles`, but the queue has something else");
  EXPECT_THAT(verdict(kGemm, {{"c[0:128, :]", "c[0:127, :]"}}), is_another);
  EXPECT_THAT(verdict(kGemm, {{"c[0:128, :]", "c[0:128, 0:120]"}}), is_another);
  EXPECT_THAT(verdict(kGemm, {{"out=f32", "out=bf16"}}), is_another);
  EXPECT_THAT(verdict(kGemm, {{"store.tiles c[0:128, :]", "store c[0:1, 0:8] from=f32@0"}}),
              breaks("unbalanced", "no store.tiles of the step takes the µop's result"));
  EXPECT_THAT(verdict(kGemm, {{"recv\n", "recv\nstore.tiles c[0:128, :] recv\n"}}),
              breaks("unbalanced", "no compute µop of the step takes"));
  EXPECT_THAT(verdict(kGemm, {{"c[128:256, :]", "c[0:128, :]"}}), breaks("race", "c[0:128, 0:128]"));
}

TEST(Panels, GoWithTheTokenOfTheUopThatFillsThem) {
  EXPECT_THAT(verdict(kGemm, {{"hold send", "hold"}}),
              breaks("unbalanced", "no compute µop of the step sends"));
  EXPECT_THAT(verdict(kSignalled, {{"  store.tiles c[0:128, :] recv\n", ""},
                                   {"  store t", "store.tiles c[0:128, :] recv\nstore t"}}),
              breaks("unbalanced", "must take the token of the µop that fills its panels"));
}

/// The second load waits for a store that comes after the third. The unused tensor makes the program wide.
constexpr std::string_view kPlaces = R"(headrace-program 3
slots 2
arena_bytes 128
input x f32[1, 8]
output y f32[2, 8]
scratch unused f32[2, 1, 8] overlaid
dependency ready
core 0
memory
  load x[:, :] to=f32@0 after=1 send
  load x[:, :] to=f32@32 wait=ready after=1 flow=1 send
  load x[:, :] to=f32@64 after=1 send
  store y[0, :] from=f32@0 signal=ready recv
  store y[1, :] from=f32@96 recv
compute 0
  copy out=f32@0 a=f32@0 rows=1 cols=8 recv send
  add out=f32@96 a=f32@32 b=f32@64 rows=1 cols=8 recv=2 send
)";

TEST(WideQueues, GiveAPlaceASlotToo) {
  EXPECT_EQ(verdict(kPlaces), "passes");
  EXPECT_EQ(verdict(kPlaces, {{"slots 2", "slots 1"}, {" overlaid", ""}}), "passes");
  EXPECT_THAT(verdict(kPlaces, {{"slots 2", "slots 1"}}), breaks("deadlock", "one of the 1 slots"));
}

/// Core 0 passes x to core 1 through plane 0, and gets it back through plane 1. There is no graph.
constexpr std::string_view kOverlaid = R"(headrace-program 3
slots 1
arena_bytes 256
input x f32[1, 8]
output y f32[2, 8]
scratch t f32[3, 2, 8] overlaid
dependency ready planes=3
core 0
memory
  load x[:, :] to=f32@0 after=1 send
  store t[0, 0, :] from=f32@0 signal=ready recv
  load t[1, 1, :] to=f32@32 wait=ready send
  store y[0, :] from=f32@32 recv
compute 0
  copy out=f32@0 a=f32@0 rows=1 cols=8 recv send
  copy out=f32@32 a=f32@32 rows=1 cols=8 recv send
core 1
memory
  load t[0, 0, :] to=f32@64 wait=ready send
  store t[1, 1, :] from=f32@64 signal=ready recv
compute 0
  copy out=f32@64 a=f32@64 rows=1 cols=8 recv send
)";

/// Expects a program that is right with planes of their own to be refused if they are overlaid.
void expect_collision(const std::string& program, const char* earlier, const char* later) {
  EXPECT_EQ(verdict(program, {{" overlaid", ""}}), "passes");
  EXPECT_THAT(verdict(program), breaks("race", "the planes of `t` are overlaid", earlier, later));
}

TEST(OverlaidPlanes, PassIfEachIsDoneWithBeforeTheNext) { EXPECT_EQ(verdict(kOverlaid), "passes"); }

TEST(OverlaidPlanes, MustFollowEveryStoreToTheOneBefore) {
  expect_collision(
      edited(kOverlaid, {{"load t[0, 0, :] to=f32@64 wait=ready", "load x[:, :] to=f32@64 after=1"}}),
      "writes plane 0", "writes plane 1");
}

TEST(OverlaidPlanes, MustFollowEveryLoadOfTheOneBefore) {
  // Core 0 reads plane 0 too, and core 1 does not hear of that.
  expect_collision(
      edited(kOverlaid, {{"  load t[1,", "load t[0, 0, :] to=f32@128 wait=ready send\nload t[1,"},
                         {"a=f32@32 rows=1 cols=8 recv", "a=f32@32 rows=1 cols=8 recv=2"}}),
      "reads plane 0", "writes plane 1");
}

TEST(OverlaidPlanes, AreGoneOnceTheNextIsStored) {
  expect_collision(edited(kOverlaid, {{"  store y", "load t[0, 0, :] to=f32@128 wait=ready send\nstore y"},
                                      {"a=f32@32 rows=1 cols=8 recv", "a=f32@32 rows=1 cols=8 recv=2"}}),
                   "reads plane 0", "writes plane 1");
}

TEST(OverlaidPlanes, AreUsedOnlyOnceInAStep) {
  EXPECT_EQ(verdict(kOverlaid, {{"store y[0, :]", "store t[2, 0, :]"}}), "passes");
  expect_collision(edited(kOverlaid, {{"store y[0, :]", "store t[0, 1, :]"}}), "writes plane 1",
                   "writes plane 0");
}

}  // namespace
}  // namespace headrace
