#include "isa/text.h"

#include <gmock/gmock.h>

#include "headrace/error.h"
#include "isa/registry.h"
#include "isa/sample.h"
#include "ops/list.h"

namespace headrace {
namespace {

using testing::ThrowsMessage;

Program parse(std::string_view text) { return parse_program(text, "p.uops"); }

TEST(Text, PrintsWhatItRead) {
  for (const std::string_view text : {kEverything, kEverythingWide, kEverythingSplit})
    EXPECT_EQ(to_text(parse(text)), text);
}

TEST(Text, TheSamplesHaveEveryOpcode) {
  const std::string all = std::string(kEverything).append(kEverythingWide).append(kEverythingSplit);
  for (const OpcodeInfo* info : all_opcodes())
    EXPECT_THAT(all,
                testing::HasSubstr("  " + std::string(info->prefix.empty() ? info->name : info->prefix)));
}

TEST(Text, FieldsLandInTheirMembers) {
  const Program program = parse(kEverything);
  // clang-format off
  Uop tiles(Opcode::kLoadTiles, MemoryFields{.row = 16, .rows = 24, .cols = 2048, .plane = 1, .wait = 0, .block = 24,
                                             .plane_reg = 1, .plane_scale = 2, .row_reg = 3, .flow = 7, .after = 2});
  const Uop norm = make_uop(ops::RmsNorm{.out = {DType::kF32, 0, 0}, .x = {DType::kF32, 0, 0},
                                         .weight = {DType::kBf16, 64, 0}, .scratch = {DType::kF32, 128, 0},
                                         .rows = 1, .cols = 16, .group = 8, .eps = 1e-5F});
  const Uop skip(Opcode::kContinueIf, ControlFields{.immediate = -3, .jump = 4, .src = 1, .reg = 2,
                                                    .compare = Compare::kLe});
  // clang-format on
  tiles.send = tiles.stream = 1;
  EXPECT_EQ(program.cores[0].memory[4], tiles);
  EXPECT_EQ(program.cores[0].compute[1][4], norm);
  EXPECT_EQ(program.cores[0].memory[2], skip);
  EXPECT_EQ(program.tensors[0].layout, (Layout{.planes = 16, .rows = 64, .cols = 2048}));
}

TEST(Text, WideFieldsLandInTheirMembers) {
  const Program program = parse(kEverythingWide);
  const CoreProgram& core = program.cores[0];
  EXPECT_EQ(core.memory[1].memory.weave, 3);
  EXPECT_EQ(core.memory[1].memory.more, 1);
  EXPECT_EQ(core.memory[2].memory.more, 0);
  // clang-format off
  const ops::Matmul sum{.out = DType::kF32, .addend = DType::kF32, .adds = true, .async = true, .hold = true,
                        .rows = 128, .cols = 256, .k = 192};
  const ops::Matmul gate{.type = DType::kF32, .gated = true, .rows = 100, .cols = 64, .k = 7};
  const ops::AttentionRows attention{.rows = 100, .head = 64, .row = 128, .window = 70, .scale = 0.125F,
                                     .first = 1, .last = 2};
  // clang-format on
  std::vector<Uop> compute{make_uop(sum), make_uop(gate), make_uop(attention)};
  for (Uop& uop : compute) uop.send = 1;
  compute[1].recv = 1;
  EXPECT_EQ(core.compute[0], compute);
  EXPECT_EQ(program.tensors[3].layout, (Layout{.planes = 2, .rows = 128, .cols = 128, .overlaid = true}));
}

TEST(Text, EarlierVersionsReadAsTheyAre) {
  const std::string body(kEverything.substr(kEverything.find('\n')));
  EXPECT_EQ(parse("headrace-program 1" + body), parse(kEverything));
  EXPECT_EQ(parse("headrace-program 2" + body), parse(kEverything));
}

TEST(Text, ByteOrderMarksLineEndsAndCommentsChangeNothing) {
  const std::string text(kEverything);
  const auto with_line_ends = [&](const std::string& end) {
    std::string changed;
    for (const char c : text) changed += c == '\n' ? end : std::string(1, c);
    return changed;
  };
  EXPECT_EQ(parse("\xEF\xBB\xBF" + with_line_ends("\r\n")), parse(text));
  EXPECT_EQ(parse(with_line_ends("\t# µop, end]\n\n")), parse(text));
  EXPECT_EQ(parse(text.substr(0, text.size() - 1)), parse(text));
}

TEST(Text, ShortFormsMeanTheLongOnes) {
  const auto with = [](const std::string& uop) {
    return parse("headrace-program 1\narena_bytes 256\ninput x f32[4, 8]\ncore 0\nmemory\n" + uop);
  };
  EXPECT_EQ(with("load x[:, :] to=f32@0/32 send"), with("load x[0, 0:4, 0:8] to=f32@0/32 send=1 flow=0"));
  EXPECT_EQ(with("load x[r1, 4] to=f32@0 send"), with("load x [ 1*r0 , r1 + 0:1, 4:5 ] send to = f32@0/0"));
  EXPECT_EQ(with("load x[r1+2, r2:4] to=f32@0 send"), with("load x[r1+2:3, r2+0:4] to=f32@0 send"));
}

TEST(Text, OnlyAStreamedOperandMayBeLeftOut) {
  const auto with = [](const std::string& uop) {
    return parse("headrace-program 5\nslots 1\narena_bytes 1024\ncore 0\ncompute 0\n" + uop);
  };
  const std::string rope =
      "rope out=bf16@64 positions=i32@128 frequencies=f32@160 rows=1 cols=16 head=16 adjacent";
  const std::string route = "route out=f32@0 scratch=f32@64 rows=1 slots=2 experts=2 top=1 normalises";
  const std::string matvec = "matvec out=f32@0 scratch=f32@64 rows=1 cols=8 k=64 block=8";
  EXPECT_THAT([&] { with(rope); }, ThrowsMessage<InputError>("p.uops:6: `rope` needs `x`"));
  EXPECT_THAT([&] { with(route); }, ThrowsMessage<InputError>("p.uops:6: `route` needs `logits`"));
  EXPECT_THAT([&] { with(matvec); }, ThrowsMessage<InputError>("p.uops:6: `matvec` needs `x`"));
  EXPECT_THAT(to_text(with(rope + " x=bf16@0")), testing::HasSubstr(" x=bf16@0 "));
  EXPECT_THAT(to_text(with(matvec + " streamed")), testing::Not(testing::HasSubstr(" x=")));
}

TEST(Text, RefusesOtherFilesAndVersions) {
  EXPECT_THAT([] { parse(""); }, ThrowsMessage<InputError>(
                                     "p.uops:1: expected `headrace-program 6`, found the end of the line"));
  EXPECT_THAT([] { parse("\x93NUMPY\x01"); },
              ThrowsMessage<InputError>("p.uops:1: expected `headrace-program 6`, found `\\x93NUMPY\\x01`"));
  EXPECT_THAT([] { parse("headrace-program 7\nnovelty"); },
              ThrowsMessage<InputError>(
                  "p.uops:1: this is a version 7 program, and only versions 1 to 6 can be read"));
}

}  // namespace
}  // namespace headrace
