// The text form loses nothing of any program that validate() accepts. The programs are random walks from
// a valid one, so that they explore the edge of what is valid without a second copy of the rules.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <bit>
#include <cmath>

#include "headrace/error.h"
#include "isa/sample.h"
#include "isa/text.h"
#include "isa/validate.h"
#include "ops/rms_norm/op.h"

namespace headrace {
namespace {

size_t any_below(size_t size) { return *rc::gen::resize(100, rc::gen::inRange<size_t>(0, size)); }

template <class Range>
auto& any_of(Range& range) {
  return range[any_below(range.size())];
}

Program sample() {
  static const Program program = parse_program(kEverything, "sample");
  return program;
}

void assert_round_trip(const Program& program) {
  const std::string text = to_text(program);
  RC_LOG() << text;
  RC_ASSERT(parse_program(text, "text") == program);
}

void expect_round_trips_near(const Program& start) {
  EXPECT_TRUE(rc::check([&] {
    Program program = start;
    std::vector<std::vector<Uop>*> streams;
    for (CoreProgram& core : program.cores) {
      streams.push_back(&core.memory);
      for (std::vector<Uop>& stream : core.compute) streams.push_back(&stream);
    }
    std::erase_if(streams, [](const auto* stream) { return stream->empty(); });
    for (int attempt = 0; attempt < 200; ++attempt) {
      Uop& uop = any_of(*any_of(streams));
      const Uop before = uop;
      const auto bytes = std::as_writable_bytes(std::span(&uop, 1));
      any_of(bytes) ^= std::byte{1} << any_below(8);
      if (find_flaw(program)) uop = before;
    }
    RC_PRE(program != start);
    assert_round_trip(program);
  }));
}

TEST(RoundTrip, SurvivesAnyValidChangeToTheWords) { expect_round_trips_near(sample()); }

TEST(RoundTrip, SurvivesAnyValidChangeToWideWords) {
  for (const std::string_view text : {kEverythingWide, kEverythingSplit})
    expect_round_trips_near(parse_program(text, "sample"));
}

TEST(RoundTrip, KeepsEveryBitOfAFloat) {
  const auto check = [](uint32_t bits) {
    Program program = sample();
    program.cores[0].compute[1][4].as<ops::RmsNorm>().eps = std::bit_cast<float>(bits);
    return parse_program(to_text(program), "text") == program;
  };
  for (const uint32_t bits : {0x80000000U, 0x00000001U, 0x007FFFFFU, 0x7F7FFFFFU})
    EXPECT_TRUE(check(bits)) << bits;
  EXPECT_TRUE(rc::check([&] {
    const uint32_t bits = *rc::gen::resize(100, rc::gen::arbitrary<uint32_t>());
    RC_PRE(std::isfinite(std::bit_cast<float>(bits)));
    RC_ASSERT(check(bits));
  }));
}

TEST(RoundTrip, KeepsAnyName) {
  EXPECT_TRUE(rc::check([] {
    Program program = sample();
    const std::vector<std::string> pieces{"r", "1", "_", ".", "send", "f32", "core", "load", "tile", "x"};
    for (int i = 0; i < 10; ++i) {
      std::string& name = i % 3 == 0 ? any_of(program.dependencies).name : any_of(program.tensors).name;
      const std::string before = name;
      name = any_of(pieces);
      while (any_below(2) == 0) name += any_of(pieces);
      if (find_flaw(program)) name = before;
    }
    assert_round_trip(program);
  }));
}

TEST(RoundTrip, DamagedTextIsRefusedWithALineOrStillValid) {
  EXPECT_TRUE(rc::check([] {
    for (int attempt = 0; attempt < 20; ++attempt) {
      const std::string_view whole = attempt % 2 == 0 ? kEverything : kEverythingWide;
      std::string text(whole);
      text.replace(any_below(text.size()), any_below(4), whole.substr(any_below(text.size()), any_below(4)));
      Program program;
      try {
        program = parse_program(text, "text");
      } catch (const InputError& error) {
        RC_ASSERT(std::string_view(error.what()).starts_with("text:"));
        continue;
      }
      assert_round_trip(program);
    }
  }));
}

}  // namespace
}  // namespace headrace
