// Where loads and stores go.
#include <fmt/format.h>

#include <algorithm>

#include "runtime/rig.h"
#include "support/devices.h"

namespace headrace {
namespace {

class Addresses : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Addresses);

TEST_P(Addresses, OneRowGoesThrough) {
  Rig rig(device(), R"(
    arena_bytes 32
    input x f32[1, 4]
    output y f32[1, 4]
    core 0
    memory
      load x[:, :] to=f32@0 send
      store y[:, :] from=f32@16 recv
    compute 0
      copy out=f32@16 a=f32@0 rows=1 cols=4 recv send)");
  rig.write("x", {1, 2, 3, 4});
  rig->run(1);
  EXPECT_EQ(rig.read("y"), (Values{1, 2, 3, 4}));
}

TEST_P(Addresses, RegistersMoveARegionOnEveryAxis) {
  Rig rig(device(), R"(
    arena_bytes 256
    input x f32[6, 5, 16]
    output y f32[2, 3, 8]
    core 0
    memory
      iadd r1, r0, 2
      iadd r2, r0, -1
      iadd r3, r0, 4
      load x[2*r1+1, r2+3:5, r3+4:8] to=f32@0/48 send
      store y[r2+2, r1+0:1, r3+0:4] from=f32@128 recv
      store y[0, 0:2, 0:4] from=f32@128/32
    compute 0
      copy out=f32@128/32 a=f32@0/48 rows=2 cols=4 recv send)");
  rig.write("x", ramp(6 * 5 * 16));
  rig->run(1);

  const auto x_at = [](int row) { return ramp(4, static_cast<float>((5 * 5 + row) * 16 + 8)); };
  Values expected(2 * 3 * 8);
  std::ranges::copy(x_at(2), &expected[0]);
  std::ranges::copy(x_at(3), &expected[8]);
  std::ranges::copy(x_at(2), &expected[(3 + 2) * 8 + 4]);
  EXPECT_EQ(rig.read("y"), expected);
}

TEST_P(Addresses, RowsMayEndInsideAGranule) {
  for (const uint32_t cols : {1, 7, 9, 63, 65}) {
    Rig rig(device(), fmt::format(R"(
      arena_bytes 2048
      input x bf16[3, {0}]
      output y f32[3, {0}]
      core 0
      memory
        load x[:, :] to=bf16@0/144 send
        store y[:, :] from=f32@1024/272 recv
      compute 0
        copy out=f32@1024/272 a=bf16@0/144 rows=3 cols={0} recv send)",
                                  cols));
    rig.write("x", ramp(3 * cols, 1));
    rig->run(1);
    EXPECT_EQ(rig.read("y"), ramp(3 * cols, 1)) << cols << " columns";
  }
}

TEST_P(Addresses, ARegionMayBeTallerThanAWarpAndWiderThanATile) {
  Rig rig(device(), R"(
    arena_bytes 65536
    input tall f32[70, 4]
    input wide f32[1, 5000]
    output tall_out f32[70, 4]
    output wide_out f32[1, 5000]
    core 0
    memory
      load tall[:, :] to=f32@0/16 send
      load wide[:, :] to=f32@4096 send
      store tall_out[:, :] from=f32@2048/16 recv
      store wide_out[:, :] from=f32@32768 recv
    compute 0
      copy out=f32@2048/16 a=f32@0/16 rows=70 cols=4 recv send
      copy out=f32@32768 a=f32@4096 rows=1 cols=5000 recv send)");
  rig.write("tall", ramp(280));
  rig.write("wide", ramp(5000));
  rig->run(1);
  EXPECT_EQ(rig.read("tall_out"), ramp(280));
  EXPECT_EQ(rig.read("wide_out"), ramp(5000));
}

TEST_P(Addresses, APitchOfZeroRepeatsARow) {
  Rig rig(device(), R"(
    arena_bytes 32
    input x i32[1, 2]
    output y i32[3, 2]
    core 0
    memory
      prefetch x[:, :]
      load x[:, :] to=i32@0 send
      store y[:, :] from=i32@16 recv
    compute 0
      copy out=i32@16 a=i32@0 rows=1 cols=2 recv send)");
  rig.write("x", {-1, 9});
  rig->run(1);
  EXPECT_EQ(rig.read("y"), (Values{-1, 9, -1, 9, -1, 9}));
}

TEST_P(Addresses, AnIndexedLoadGathersRowsOfItsPlane) {
  Rig rig(device(), R"(
    arena_bytes 128
    input x f32[2, 10, 1]
    input ids i32[4, 1]
    output y f32[3, 1]
    core 0
    memory
      load x[1, 0:3, :] to=f32@0/16 index=ids[1] send
      store y[:, :] from=f32@64/16 recv
    compute 0
      copy out=f32@64/16 a=f32@0/16 rows=3 cols=1 recv send)");
  rig.write("x", ramp(20));
  rig.write("ids", {5, 9, 0, 9});
  rig->run(1);
  EXPECT_EQ(rig.read("y"), (Values{19, 10, 19}));
}

TEST_P(Addresses, AnIndexedStoreScattersRows) {
  Rig rig(device(), R"(
    arena_bytes 128
    input x f32[3, 1]
    input ids i32[4, 1]
    output y f32[6, 1]
    core 0
    memory
      load x[:, :] to=f32@0/16 send
      store y[0:3, :] from=f32@64/16 index=ids[1] recv
    compute 0
      copy out=f32@64/16 a=f32@0/16 rows=3 cols=1 recv send)");
  rig.write("x", {7, 8, 9});
  rig.write("ids", {1, 5, 0, 3});
  rig->run(1);
  EXPECT_EQ(rig.read("y"), (Values{8, 0, 0, 9, 0, 7}));
}

TEST_P(Addresses, AnIndexIsReadAfterTheWait) {
  Rig rig(device(), R"(
    arena_bytes 32
    input x f32[10, 1]
    input choice i32[1, 1]
    scratch ids i32[1, 1]
    output y f32[1, 1]
    dependency chosen
    core 0
    memory
      load x[0, :] to=f32@0 index=ids[0] wait=chosen send
      store y[:, :] from=f32@16 recv
    compute 0
      copy out=f32@16 a=f32@0 rows=1 cols=1 recv send
    core 1
    memory
      load choice[:, :] to=i32@0 send
      store ids[:, :] from=i32@16 signal=chosen recv
    compute 0
      loop r1, 2000   # dawdles, so that an early read would show
      end
      copy out=i32@16 a=i32@0 rows=1 cols=1 recv send)");
  rig.write("x", ramp(10, 100));
  rig.write("choice", {6});
  rig->run(1);
  EXPECT_EQ(rig.read("y"), Values{106});
}

TEST_P(Addresses, ReachPastFourGibibytes) {
  constexpr uint64_t kFar = 1 << 20;  // rows of 4096 bytes; in 32 bits it would wrap to row 0
  if (device().free_bytes() < (kFar + 4096) * 4096) GTEST_SKIP() << "needs 4 GiB of memory";
  Rig rig(device(), R"(
    slots 1
    in_flight_bytes 16384
    arena_bytes 1024
    input big bf16[1048592, 2048] tile=8x64
    input ids i32[1, 1]
    output y f32[1, 8]
    core 0
    memory
      load big[1048576, 0:64] to=bf16@0 send
      load big[0, 0:64] to=bf16@128 index=ids[0] send
      load.tiles big[1048576:1048584, 0:64] block=8 send
      store big[1048584, 0:64] from=bf16@256 recv
      store y[:, :] from=f32@384 recv
    compute 0
      add out=bf16@256 a=bf16@0 b=bf16@128 rows=1 cols=64 recv=2 send
      matvec out=f32@384 x=bf16@0 scratch=f32@512 rows=1 cols=8 k=64 block=8 send)");
  rig.write("big", Values(2048, 2), kFar);
  rig.write("big", Values(2048, 5), kFar + 1);
  rig.write("ids", {kFar + 1});
  rig->run(1);

  Values sums(64, 7);
  sums.resize(2048);
  EXPECT_EQ(rig.read("big", kFar + 8, 1), sums);
  EXPECT_EQ(rig.read("big", 8, 1), Values(2048));
  EXPECT_EQ(rig.read("y"), (Values{64 * 2 * 2, 64 * 2 * 5, 0, 0, 0, 0, 0, 0}));
}

}  // namespace
}  // namespace headrace
