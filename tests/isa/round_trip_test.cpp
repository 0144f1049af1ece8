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

TEST(RoundTrip, SurvivesAnyValidChangeToTheWords) {
  EXPECT_TRUE(rc::check([] {
    Program program = sample();
    const std::array streams{&program.cores[0].memory, &program.cores[0].compute[1],
                             &program.cores[1].compute[0]};
    for (int attempt = 0; attempt < 200; ++attempt) {
      Uop& uop = any_of(*any_of(streams));
      const Uop before = uop;
      const auto bytes = std::as_writable_bytes(std::span(&uop, 1));
      any_of(bytes) ^= std::byte{1} << any_below(8);
      if (find_flaw(program)) uop = before;
    }
    RC_PRE(program != sample());
    assert_round_trip(program);
  }));
}

TEST(RoundTrip, KeepsEveryBitOfAFloat) {
  const auto check = [](uint32_t bits) {
    Program program = sample();
    program.cores[0].compute[1][4].compute.scalar = std::bit_cast<float>(bits);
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
      std::string text(kEverything);
      text.replace(any_below(text.size()), any_below(4),
                   kEverything.substr(any_below(text.size()), any_below(4)));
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
