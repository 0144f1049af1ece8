// For each rule, a small program that breaks it, an edit or two away from one that does not.
#include "check/edited.h"

namespace headrace {
namespace {

/// Core 0 squares x, and core 1 doubles that.
constexpr std::string_view kCounter = R"(headrace-program 1
arena_bytes 256
input x f32[1, 8]
output y f32[1, 8]
scratch t f32[1, 8]
dependency ready
node 0 = x[0]
node 1 = mul(0, 0) f32[1, 8] name=square
node 2 = add(1, 1) f32[1, 8] name=twice to=y
core 0
memory
  load x[:, :] to=f32@0 after=1 send
  store t[:, :] from=f32@32 signal=ready recv
compute 0
  mul out=f32@32 a=f32@0 b=f32@0 rows=1 cols=8 recv send
core 1
memory
  load t[:, :] to=f32@64 wait=ready after=1 send
  store y[:, :] from=f32@96 recv
compute 0
  add out=f32@96 a=f32@64 b=f32@64 rows=1 cols=8 recv send
)";

/// Core 0 sends x to core 1 and gets it back. There is no graph.
constexpr std::string_view kHandoffs = R"(headrace-program 1
arena_bytes 256
input x f32[1, 8]
output y f32[1, 8]
handoff there f32[1, 8] copies=2
handoff back f32[1, 8] copies=2
core 0
memory
  load x[:, :] to=f32@0 after=1 send
  store.handoff there[:, :] from=f32@0 recv
  load.handoff back[:, :] to=f32@32 send
  store y[:, :] from=f32@32 recv
compute 0
  copy out=f32@0 a=f32@0 rows=1 cols=8 recv send
  copy out=f32@32 a=f32@32 rows=1 cols=8 recv send
core 1
memory
  load.handoff there[:, :] to=f32@64 send
  store.handoff back[:, :] from=f32@64 recv
compute 0
  copy out=f32@64 a=f32@64 rows=1 cols=8 recv send
)";

/// Four tiles of weights go through two slots.
constexpr std::string_view kProduct = R"(headrace-program 1
slots 2
in_flight_bytes 16384
arena_bytes 8192
streams 2
input x bf16[1, 2048]
input w bf16[32, 2048] tile=8x1024
output y f32[1, 16]
node 0 = x[0]
node 1 = w[0]
node 2 = matvec(0, 1) f32[1, 16] to=y
core 0
memory
  load x[:, :] to=bf16@0 after=1 flow=1 send
  load.tiles w[0:16, :] block=16 send
  store y[:, :] from=f32@4096 recv
compute 0
  matvec out=f32@4096 x=bf16@0 scratch=f32@4160 rows=1 cols=16 k=2048 block=16 recv send
)";

/// Each row of x goes through the same place, and is added to a sum that lasts from step to step.
constexpr std::string_view kLoop = R"(headrace-program 1
arena_bytes 256
input x f32[4, 8]
input sum f32[4, 8]
core 0
memory
  loop r1, 4
    load x[r1, r2+0:8] to=f32@0 after=1 send
    load sum[r1, :] to=f32@32 send
    store sum[r1, :] from=f32@64 recv
  end
compute 0
  loop r1, 4
    add out=f32@64 a=f32@0 b=f32@32 rows=1 cols=8 recv=2 send
  end
)";

TEST(Rules, PassTheProgramsAsTheyStand) {
  for (const std::string_view program : {kCounter, kHandoffs, kProduct, kLoop})
    EXPECT_EQ(verdict(program), "passes");
}

TEST(Races, NameBothUopsTheRegionAndTheRemedy) {
  EXPECT_EQ(
      verdict(kCounter, {{"wait=ready ", ""}}),
      "race: nothing orders these two at t[0:1, 0:8]; the reader must `wait` for a counter that the store "
      "signals, or else be over first\n"
      "  p:13: core 0, memory, µop 1: store t[0:1, 0:8] from=f32@32 signal=ready recv\n"
      "      for `square` (node 1, mul), writes it\n"
      "  p:18: core 1, memory, µop 0: load t[0:1, 0:8] to=f32@64 after=1 send\n"
      "      for `square` (node 1, mul), taken by `add`, reads it");
}

TEST(Races, StoreBeforeItsResult) {
  EXPECT_THAT(verdict(kCounter, {{"signal=ready recv", "signal=ready"}, {"recv send", "recv"}}),
              breaks("race", "bytes 32:64 of core 0's arena", "p:13:", "p:15:"));
}

TEST(Races, LoadOverAnOperandInTheNextIteration) {
  EXPECT_THAT(verdict(kLoop, {{"after=1 ", ""}}), breaks("race", "needs an `after`", "p:8:"));
  EXPECT_THAT(verdict(kLoop, {{"after=1", "after=2"}}), breaks("race", "needs an `after`"));
}

TEST(Races, LoadOverAnOperandInTheNextStep) {
  EXPECT_THAT(verdict(kCounter, {{"after=1 ", ""}}), breaks("race", "in the next step", "p:12:", "p:15:"));
}

TEST(Races, LoadsOfDifferentFlowsPassEachOther) {
  EXPECT_THAT(verdict(kLoop, {{"to=f32@32", "to=f32@32 flow=1"}}), breaks("race", "bytes 32:64"));
  EXPECT_EQ(verdict(kLoop, {{"to=f32@32", "to=f32@32 flow=5"}}), "passes");
}

TEST(Races, TwoStoresToOneRegion) {
  EXPECT_THAT(verdict(kHandoffs, {{"recv\ncompute 0\n  copy out=f32@64",
                                   "recv\nstore y[:, 4:8] from=f32@64\ncompute 0\n  copy out=f32@64"}}),
              breaks("race", "y[0:1, 4:8]", "core 0", "core 1"));
}

TEST(Races, StoreOverWhatAnotherCoreHasStillToRead) {
  EXPECT_THAT(verdict(kCounter, {{"signal=ready recv", "signal=ready recv\nstore t[:, :] from=f32@0"}}),
              breaks("race", "t[0:1, 0:8]"));
}

TEST(Races, AHandoffPublishesOnlyItsOwnWords) {
  EXPECT_THAT(verdict(kHandoffs, {{"  store.handoff there[:, :] from=f32@0 recv",
                                   "store y[:, :] from=f32@0 recv\nstore.handoff there[:, :] from=f32@0"},
                                  {"to=f32@64 send", "to=f32@64 send\nload y[:, :] to=f32@96 send"},
                                  {"a=f32@64 rows=1 cols=8 recv", "a=f32@64 rows=1 cols=8 recv=2"}}),
              breaks("race", "y[0:1, 0:8]"));
}

TEST(Races, AStepClosesWhileAHandoffIsStillPolled) {
  EXPECT_THAT(verdict(kHandoffs, {{"  store y[:, :] from=f32@32 recv\n", ""},
                                  {"a=f32@32 rows=1 cols=8 recv send", "a=f32@32 rows=1 cols=8 recv"}}),
              breaks("race", "mark it unwritten in `back`"));
}

TEST(Races, AResultOverlapsItsOwnOperandOrScratch) {
  EXPECT_THAT(verdict(kCounter, {{"mul out=f32@32", "mul out=f32@16"}}), breaks("race", "must be apart"));
  EXPECT_THAT(verdict(kProduct, {{"scratch=f32@4160", "scratch=f32@4128"}}), breaks("race", "must be apart"));
}

TEST(UndefinedData, InTheArena) {
  EXPECT_THAT(verdict(kLoop, {{"b=f32@32", "b=f32@128"}}), breaks("undefined data", "`b` takes in byte 128"));
}

TEST(UndefinedData, InAScratchTensor) {
  EXPECT_THAT(verdict(kCounter, {{"store t[:, :]", "store t[:, 0:4]"}}),
              breaks("undefined data", "has not stored all of t[0:1, 0:8]"));
}

TEST(Meaning, TheWrongOperator) {
  EXPECT_THAT(verdict(kCounter, {{"  add out", "  mul out"}}),
              breaks("wrong result", "the graph has no f32 `mul` of `square`"));
}

TEST(Meaning, TheWrongRegionOfAnOperand) {
  EXPECT_THAT(verdict(kProduct, {{"w[0:16", "w[8:24"}}), breaks("wrong result", "y[0:1, 0:16] is to get"));
}

TEST(Meaning, AProductOverTooFewColumns) {
  EXPECT_THAT(verdict(kProduct, {{"w[0:16, :]", "w[0:16, 0:1024]"}, {"k=2048", "k=1024"}}),
              breaks("wrong result", "`k` is 1024, but should be 2048"));
}

TEST(Meaning, AnOutputIsWrittenWholeAndOnce) {
  EXPECT_THAT(verdict(kCounter, {{"store y[:, :]", "store y[:, 0:4]"}}),
              breaks("wrong result", "4 elements of `twice` (node 2, add) are never stored to `y`"));
  EXPECT_THAT(verdict(kCounter, {{"from=f32@96 recv", "from=f32@96 recv\nstore y[:, :] from=f32@96"}}),
              breaks("wrong result", "written twice"));
}

TEST(Meaning, AnInputIsLeftAlone) {
  EXPECT_THAT(verdict(kCounter, {{"from=f32@96 recv", "from=f32@96 recv\nstore x[:, :] from=f32@96"}}),
              breaks("wrong result", "no such write to x[0:1, 0:8]"));
}

TEST(Meaning, NoInputOrAttributeOfANodeIsIgnored) {
  EXPECT_THAT(verdict(kCounter, {{"add(1, 1)", "add(1, 1, 0)"}}), breaks("wrong result", "too many inputs"));
  EXPECT_THAT(verdict(kCounter, {{"to=y", "to=y scale=2"}}), breaks("wrong result", "an attribute"));
}

TEST(Deadlocks, ThroughDependencies) {
  EXPECT_THAT(verdict(kCounter, {{"to=f32@0", "to=f32@0 wait=ready"}}),
              breaks("deadlock", "p:12:", "waits for the counter `ready`", "p:13:", "p:15:"));
}

/// Stream 1 needs what stream 0 makes, but its µops come first.
constexpr std::string_view kTwoStreams = R"(headrace-program 1
slots 3
in_flight_bytes 16384
arena_bytes 8192
streams 2
input x bf16[1, 64]
input w bf16[64, 64] tile=8x64
output y f32[1, 16]
handoff h bf16[1, 64] copies=2
core 0
memory
  load.handoff h[:, :] to=bf16@4096 flow=1 stream=1 send
  load.tiles w[0:16, :] block=8 flow=2 stream=1 send
  store y[:, :] from=f32@4224 stream=1 recv
  load x[:, :] to=bf16@0 after=1 flow=3 send
  load.tiles w[:, :] block=8 send
  store.handoff h[:, :] from=bf16@128 recv
compute 0
  matvec out=bf16@128 x=bf16@0 scratch=f32@256 rows=1 cols=64 k=64 block=8 recv send
compute 1
  matvec out=f32@4224 x=bf16@4096 scratch=f32@4352 rows=1 cols=16 k=64 block=8 recv send
)";

TEST(Deadlocks, BehindAnotherUopInItsUnit) {
  EXPECT_EQ(verdict(kTwoStreams), "passes");
  EXPECT_THAT(verdict(kTwoStreams, {{"flow=3", "flow=1"}}),
              breaks("deadlock", "waits for h[0:1, 0:64] to be stored",
                     "p:12:", "p:15:", "behind another µop", "p:17:", "p:19:"));
}

TEST(Deadlocks, OverSlots) {
  EXPECT_THAT(verdict(kTwoStreams, {{"slots 3", "slots 2"}}),
              breaks("deadlock", "one of the 2 slots", "p:16:"));
}

/// The compute stream takes nothing until the store that comes last has been handed to its unit.
constexpr std::string_view kBacklog = R"(headrace-program 1
arena_bytes 1024
input x f32[1, 4]
output y f32[64, 4]
handoff h f32[1, 4] copies=2
streams 2
core 0
memory
  load.handoff h[:, :] to=f32@0 flow=1 stream=1 send
  loop r1, 8
    store y[r1, :] from=f32@0 stream=1 recv
  end
  load x[:, :] to=f32@16 after=1 send
  store.handoff h[:, :] from=f32@16 recv
compute 0
  copy out=f32@16 a=f32@16 rows=1 cols=4 recv send
compute 1
  copy out=f32@0 a=f32@0 rows=1 cols=4 recv
  loop r2, 8
    copy out=f32@32 a=f32@0 rows=1 cols=4 send
  end
)";

TEST(Deadlocks, AtAFullUnit) {
  EXPECT_EQ(verdict(kBacklog), "passes");
  EXPECT_THAT(verdict(kBacklog, {{"r1, 8", "r1, 9"}, {"r2, 8", "r2, 9"}}),
              breaks("deadlock", "room at a unit that has 8 µops"));
}

TEST(Deadlocks, AtAFullQueue) {
  const auto with_tiles = [](std::string_view region, std::string_view cols) {
    return verdict(kTwoStreams, {{"slots 3", "slots 32"},
                                 {"w bf16[64, 64]", "w bf16[256, 64]"},
                                 {"y f32[1, 16]", "y f32[1, 256]"},
                                 {"y[:, :]", "y[:, 0:16]"},
                                 {"w[:, :]", "w[0:64, :]"},
                                 {"w[0:16, :]", region},
                                 {"scratch=f32@4352 rows=1 cols=16", cols}});
  };
  EXPECT_EQ(with_tiles("w[0:248, :]", "scratch=f32@6144 rows=1 cols=248"), "passes");
  EXPECT_THAT(with_tiles("w[0:256, :]", "scratch=f32@6144 rows=1 cols=256"),
              breaks("deadlock", "room in a queue of 32 entries"));
}

TEST(Balance, OfPlaces) {
  EXPECT_THAT(verdict(kLoop, {{"recv=2", "recv=3"}}), breaks("unbalanced", "no load of the step sends"));
  EXPECT_THAT(verdict(kLoop, {{"recv=2", "recv=1"}}), breaks("unbalanced", "never freed"));
}

TEST(Balance, OfTokens) {
  EXPECT_THAT(verdict(kLoop, {{"recv=2 send", "recv=2"}}),
              breaks("unbalanced", "no compute µop of the step sends"));
  EXPECT_THAT(verdict(kLoop, {{"f32@64 recv", "f32@64"}}),
              breaks("unbalanced", "no store of the step takes"));
}

TEST(Balance, OfTiles) {
  EXPECT_THAT(verdict(kProduct, {{"w[0:16", "w[0:32"}}),
              breaks("unbalanced", "more tiles than the µop takes"));
  EXPECT_THAT(verdict(kProduct, {{"block=16 send", "block=8 send"}}),
              breaks("unbalanced", "in another order"));
  EXPECT_THAT(verdict(kProduct, {{"recv send", "recv=2 send"}}),
              breaks("unbalanced", "the queue has tiles next"));
  EXPECT_THAT(verdict(kProduct, {{"tile=8x1024", "tile=8x512"}}), breaks("unbalanced", "tiles of 8x1024"));
}

TEST(Balance, OfCounters) {
  EXPECT_THAT(verdict(kCounter, {{"dependency ready", "dependency ready signals=2"}}),
              breaks("unbalanced", "`ready` gets 1 signals in a step, but declares 2"));
  EXPECT_THAT(verdict(kCounter, {{"from=f32@96 recv", "from=f32@96 signal=ready recv"}}),
              breaks("unbalanced", "`ready` gets 2 signals in a step, but declares 1"));
}

TEST(Balance, OfHandoffs) {
  EXPECT_THAT(verdict(kHandoffs, {{"store.handoff back[:, :]", "store.handoff back[:, 0:4]"}}),
              breaks("unbalanced", "does not store all of back[0:1, 0:8]"));
  EXPECT_THAT(
      verdict(kHandoffs, {{"from=f32@64 recv", "from=f32@64 recv\nstore.handoff back[:, :] from=f32@64"}}),
      breaks("race", "back[0:1, 0:8] is written twice"));
}

TEST(Bounds, OfAnAddressFromARegister) {
  EXPECT_THAT(verdict(kLoop, {{"r1, 4", "r1, 5"}}), breaks("out of bounds", "[0, 4, 0]", "`x`", "p:8:"));
}

TEST(Bounds, Alignment) {
  const std::string wide =
      edited(kLoop, {{"x f32[4, 8]", "x f32[4, 16]"}, {"memory", "memory\niadd r2, r0, 4"}});
  EXPECT_EQ(verdict(wide), "passes");
  EXPECT_THAT(verdict(wide, {{"r0, 4", "r0, 2"}}), breaks("out of bounds", "misaligned"));
  EXPECT_THAT(verdict(kLoop, {{"store sum[r1, :]", "store sum[r1, r2+0:3]"}}),
              breaks("out of bounds", "misaligned"));
}

TEST(Limits, ALoopOfBillionsIsBeyondTheChecker) {
  EXPECT_THAT(verdict(kLoop, {{"memory", "memory\nloop r3, 2000000000\nend"}}),
              breaks("cannot prove", "too large"));
}

}  // namespace
}  // namespace headrace
