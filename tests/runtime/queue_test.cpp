// The queues, slots, flows and streams inside one core.
#include <fmt/format.h>

#include "ops/matvec/op.h"
#include "runtime/rig.h"
#include "support/devices.h"

namespace headrace {
namespace {

/// Integers in [-4, 4], whose products add up exactly in any order.
Values small_integers(size_t count, uint64_t seed) {
  Values values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(mix(mix(seed) + i) % 9) - 4;
  return values;
}

Values times_transpose(const Values& x, const Values& weights) {
  Values y(weights.size() / x.size());
  for (size_t i = 0; i < weights.size(); ++i) y[i / x.size()] += weights[i] * x[i % x.size()];
  return y;
}

class Queues : public DeviceTest {
 protected:
  struct Matvec {
    uint32_t slots, in_flight_slots, n, k, block;
  };

  /// Three steps, so that the slots and the queue also wrap from one step to the next.
  void expect_product(const Matvec& m) {
    Rig rig(device(),
            fmt::format(R"(
      slots {slots}
      in_flight_bytes {in_flight}
      arena_bytes 12288
      input x bf16[1, {k}]
      input w bf16[{n}, {k}] tile=8x{tile}
      output y f32[1, {n}]
      core 0
      memory
        load x[:, :] to=bf16@0 after=1 send
        load.tiles w[:, :] block={block} flow=1 send
        store y[:, :] from=f32@8192 recv
      compute 0
        matvec out=f32@8192 x=bf16@0 scratch=f32@10240 rows=1 cols={n} k={k} block={block} recv send)",
                        fmt::arg("slots", m.slots), fmt::arg("in_flight", m.in_flight_slots * kTileBytes),
                        fmt::arg("n", m.n), fmt::arg("k", m.k), fmt::arg("block", m.block),
                        fmt::arg("tile", ops::matvec_tile(m.k).cols)));
    const Values x = small_integers(m.k, 1);
    const Values w = small_integers(size_t{m.n} * m.k, 2);
    rig.write("x", x);
    rig.write("w", w);
    rig->run(3);
    EXPECT_EQ(rig.read("y"), times_transpose(x, w));
  }
};
HEADRACE_ON_EVERY_DEVICE(Queues);

TEST_P(Queues, OneTile) { expect_product({.slots = 1, .in_flight_slots = 1, .n = 8, .k = 64, .block = 8}); }

TEST_P(Queues, OneSlotServesManyLaps) {
  expect_product({.slots = 1, .in_flight_slots = 1, .n = 400, .k = 128, .block = 16});
}

TEST_P(Queues, MoreSlotsThanMayBeInFlight) {
  expect_product({.slots = 7, .in_flight_slots = 2, .n = 160, .k = 2048, .block = 32});
}

TEST_P(Queues, TilesOverhangBothEdges) {
  expect_product({.slots = 3, .in_flight_slots = 3, .n = 43, .k = 1100, .block = 24});
}

TEST_P(Queues, MoreLoadsThanEntries) {
  std::string loads;
  std::string additions;
  for (uint32_t i = 1; i < 100; ++i) {
    loads += fmt::format("load x[{}, :] to=f32@{} flow={} send\n", i, 16 * i, i % 7);
    additions += fmt::format("add out=f32@0 a=f32@0 b=f32@{} rows=1 cols=1 recv\n", 16 * i);
  }
  Rig rig(device(), fmt::format(R"(
    arena_bytes 1616
    input x f32[100, 1]
    output y f32[1, 1]
    core 0
    memory
      load x[0, :] to=f32@1600 send
      {}
      store y[:, :] from=f32@1600 recv
    compute 0
      copy out=f32@0 a=f32@1600 rows=1 cols=1 recv
      {}
      copy out=f32@1600 a=f32@0 rows=1 cols=1 send)",
                                loads, additions));
  rig.write("x", ramp(100, 1));
  rig->run(1);
  EXPECT_EQ(rig.read("y"), Values{5050});
}

TEST_P(Queues, OneUopTakesAFullQueue) {
  std::string loads;
  for (uint32_t i = 0; i < kQueueEntries; ++i) {
    loads += fmt::format("load x[{}, :] to=f32@{} after=1 flow={} send\n", i, 16 * i, i);
  }
  Rig rig(device(), fmt::format(R"(
    arena_bytes 1024
    input x f32[32, 4]
    output y f32[32, 4]
    core 0
    memory
      {}
      store y[:, :] from=f32@512/16 recv
    compute 0
      copy out=f32@512/16 a=f32@0/16 rows=32 cols=4 recv=32 send)",
                                loads));
  rig.write("x", ramp(128));
  rig->run(3);
  EXPECT_EQ(rig.read("y"), ramp(128));
}

TEST_P(Queues, ComputeMayRunManyTokensAheadOfTheStores) {
  Rig rig(device(), R"(
    arena_bytes 48
    input x f32[1, 1]
    output y f32[100, 1]
    core 0
    memory
      load x[:, :] to=f32@0 send
      loop r1, 100
        store y[r1, :] from=f32@16 recv
      end
    compute 0
      copy out=f32@16 a=f32@0 rows=1 cols=1 recv
      loop r1, 100
        copy out=f32@32 a=f32@0 rows=1 cols=1 send
      end)");
  rig.write("x", {3});
  rig->run(1);
  EXPECT_EQ(rig.read("y"), Values(100, 3));
}

TEST_P(Queues, AfterGuardsTwoBuffersThatTakeTurns) {
  Rig rig(device(), R"(
    arena_bytes 64
    input x f32[200, 4]
    output y f32[200, 4]
    core 0
    memory
      loop r1, 100
        imul r2, r1, 2
        load x[r2, :] to=f32@0 after=2 send
        store y[r2, :] from=f32@16 recv
        load x[r2+1, :] to=f32@32 after=2 flow=1 send
        store y[r2+1, :] from=f32@48 recv
      end
    compute 0
      loop r1, 100
        copy out=f32@16 a=f32@0 rows=1 cols=4 recv send
        copy out=f32@48 a=f32@32 rows=1 cols=4 recv send
      end)");
  rig.write("x", ramp(800));
  rig->run(2);
  EXPECT_EQ(rig.read("y"), ramp(800));
}

TEST_P(Queues, TwoStreamsHaveTheirOwnQueuesAndRegisters) {
  Rig rig(device(), R"(
    streams 2
    arena_bytes 64
    input x f32[40, 4]
    output doubled f32[40, 4]
    output squared f32[40, 4]
    core 0
    memory
      loop r1, 40
        load x[r1, :] to=f32@0 after=1 send
        load x[r1, :] to=f32@32 after=1 flow=1 stream=1 send
        store squared[r1, :] from=f32@48 stream=1 recv
        store doubled[r1, :] from=f32@16 recv
      end
    compute 0
      loop r1, 40
        add out=f32@16 a=f32@0 b=f32@0 rows=1 cols=4 recv send
      end
    compute 1
      loop r1, 40
        mul out=f32@48 a=f32@32 b=f32@32 rows=1 cols=4 recv send
      end)");
  const Values x = ramp(160);
  rig.write("x", x);
  rig->run(2);

  Values doubled = x;
  Values squared = x;
  for (float& value : doubled) value += value;
  for (float& value : squared) value *= value;
  EXPECT_EQ(rig.read("doubled"), doubled);
  EXPECT_EQ(rig.read("squared"), squared);
}

TEST_P(Queues, AFlowPassesOneThatWaits) {
  // The first load needs the result of the second, so this ends only if flow 1 overtakes flow 0.
  Rig rig(device(), R"(
    streams 2
    arena_bytes 64
    input x f32[1, 1]
    scratch middle f32[1, 1]
    output y f32[1, 1]
    dependency ready
    core 0
    memory
      load middle[:, :] to=f32@0 wait=ready send
      load x[:, :] to=f32@32 flow=1 stream=1 send
      store y[:, :] from=f32@16 recv
      store middle[:, :] from=f32@48 signal=ready stream=1 recv
    compute 0
      add out=f32@16 a=f32@0 b=f32@0 rows=1 cols=1 recv send
    compute 1
      mul out=f32@48 a=f32@32 b=f32@32 rows=1 cols=1 recv send)");
  rig.write("x", {3});
  rig->run(1);
  EXPECT_EQ(rig.read("y"), Values{18});
}

TEST_P(Queues, TwoStreamsShareTheSlots) {
  Rig rig(device(), R"(
    streams 2
    slots 3
    in_flight_bytes 32768
    arena_bytes 4096
    input x bf16[1, 128]
    input w bf16[160, 128] tile=8x128
    output y f32[1, 160]
    core 0
    memory
      load x[:, :] to=bf16@0 after=1 send
      load x[:, :] to=bf16@2048 after=1 flow=2 stream=1 send
      load.tiles w[0:80, :] block=16 flow=1 send
      load.tiles w[80:160, :] block=16 flow=3 stream=1 send
      store y[:, 0:80] from=f32@512 recv
      store y[:, 80:160] from=f32@2560 stream=1 recv
    compute 0
      matvec out=f32@512 x=bf16@0 scratch=f32@1024 rows=1 cols=80 k=128 block=16 recv send
    compute 1
      matvec out=f32@2560 x=bf16@2048 scratch=f32@3072 rows=1 cols=80 k=128 block=16 recv send)");
  const Values x = small_integers(128, 1);
  const Values w = small_integers(160 * 128, 2);
  rig.write("x", x);
  rig.write("w", w);
  rig->run(3);
  EXPECT_EQ(rig.read("y"), times_transpose(x, w));
}

}  // namespace
}  // namespace headrace
