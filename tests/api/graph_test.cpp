// What only C++ can do with a graph, and the bounds of borrowed arrays. The operators' tests are in Python.
#include "headrace/graph.h"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>

#include "check/check.h"
#include "isa/scalar.h"
#include "isa/text.h"
#include "runtime/cpu/device.h"

namespace headrace::graph {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

auto refused(const std::string& message) { return ThrowsMessage<InputError>(HasSubstr(message)); }

/// A matrix whose rows each end where a page does, and are followed by a page that may not be touched.
template <class T>
class Fenced {
 public:
  Fenced(DType dtype, uint32_t rows, uint32_t cols)
      : shape_{dtype, rows, cols},
        pages_(static_cast<std::byte*>(
            mmap(nullptr, rows * pitch(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    for (uint32_t row = 0; row < rows; ++row)
      EXPECT_EQ(mprotect(pages_ + row * pitch(), pitch() / 2, PROT_READ | PROT_WRITE), 0);
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(pages_, shape_.rows * pitch()); }

  T* operator[](uint32_t row) const {
    return reinterpret_cast<T*>(pages_ + row * pitch() + pitch() / 2) - shape_.cols;
  }
  Array view() const { return {(*this)[0], shape_, pitch()}; }
  ExternalBuffer borrowed() const {
    return {reinterpret_cast<std::byte*>((*this)[0]), static_cast<uint32_t>(pitch())};
  }

 private:
  static size_t pitch() { return 2 * sysconf(_SC_PAGESIZE); }

  Shape shape_;
  std::byte* pages_;
};

/// y = x w' + bias, with rows that end within a granule. A few rows make a matvec, and more a matmul.
class FencedProduct : public testing::TestWithParam<uint32_t> {
 protected:
  static constexpr uint32_t kDepth = 75, kCols = 21;

  FencedProduct() {
    const Value x = graph_.input("x", x_.view().shape), w = graph_.input("w", w_.view().shape);
    graph_.output("y", graph_.linear(x, w, DType::kF32) + graph_.input("bias", bias_.view().shape));
    for (uint32_t i = 0; i < kDepth; ++i) {
      for (uint32_t row = 0; row < GetParam(); ++row) x_[row][i] = to_bf16(static_cast<float>((row + i) % 5));
      for (uint32_t col = 0; col < kCols; ++col) w_[col][i] = to_bf16(static_cast<float>(col * i % 7));
    }
    for (uint32_t col = 0; col < kCols; ++col) bias_[0][col] = static_cast<float>(col);
  }

  void expect_product() const {
    for (uint32_t row = 0; row < GetParam(); ++row) {
      for (uint32_t col = 0; col < kCols; ++col) {
        float sum = bias_[0][col];
        for (uint32_t i = 0; i < kDepth; ++i) sum += from_bf16(x_[row][i]) * from_bf16(w_[col][i]);
        ASSERT_EQ(y_[row][col], sum) << row << ", " << col;
      }
    }
  }

  Graph graph_;
  Fenced<uint16_t> x_{DType::kBf16, GetParam(), kDepth}, w_{DType::kBf16, kCols, kDepth};
  Fenced<float> bias_{DType::kF32, 1, kCols}, y_{DType::kF32, GetParam(), kCols};
};
INSTANTIATE_TEST_SUITE_P(, FencedProduct, testing::Values(3, 130), testing::PrintToStringParamName());

TEST_P(FencedProduct, StaysWithinItsArrays) {
  graph_.compile({.device = "cpu", .threads = 2})
      .run({{"x", x_.view()}, {"w", w_.view()}, {"bias", bias_.view()}, {"y", y_.view()}});
  expect_product();
}

TEST_P(FencedProduct, StaysWithinItsArraysAsCompiledForACard) {
  const headrace::Program program = parse_program(graph_.check("h100").program, "program");
  const std::unique_ptr<Device> device = open_adversarial_device(Machine::hopper(), 1);
  const std::unique_ptr<Executable> executable = device->load(program, {}, {.has_external_buffers = true});
  const std::map<std::string, ExternalBuffer> named{
      {"x", x_.borrowed()}, {"w", w_.borrowed()}, {"bias", bias_.borrowed()}, {"y", y_.borrowed()}};
  std::vector<ExternalBuffer> arrays;
  arrays.reserve(program.tensors.size());
  for (const TensorDecl& tensor : program.tensors)
    arrays.push_back(named.contains(tensor.name) ? named.at(tensor.name) : ExternalBuffer{});
  executable->launch_on(arrays, nullptr);
  ASSERT_TRUE(executable->wait(1, std::chrono::minutes(5)));
  expect_product();
}

constexpr Shape kSquare{DType::kF32, 2, 2};

Program squaring() {
  Graph graph;
  const Value x = graph.input("x", kSquare);
  graph.output("y", x * x);
  return graph.compile({.device = "cpu", .threads = 1});
}

TEST(PublicGraph, ProgramOutlivesItsGraph) {
  const std::array<float, 4> x{1, 2, 3, 4};
  std::array<float, 4> y{};
  Program program = squaring();
  EXPECT_EQ(program.outputs(), (Shapes{{"y", kSquare}}));
  program.run({{"x", {x.data(), kSquare}}, {"y", {y.data(), kSquare}}});
  EXPECT_THAT(y, ElementsAre(1, 4, 9, 16));
}

TEST(PublicGraph, RefusesAWrongView) {
  std::array<float, 4> x{}, y{};
  Program program = squaring();
  const auto run = [&](const Array& output) {
    return [&, output] { program.run({{"x", {x.data(), kSquare}}, {"y", output}}); };
  };
  EXPECT_THAT(run({y.data(), {DType::kBf16, 2, 2}}), refused("`y` is bf16 [2, 2]; expected f32 [2, 2]"));
  EXPECT_THAT(run({.data = y.data(), .shape = kSquare, .cuda = 1}),
              refused("`y` is on cuda:1; expected cpu"));
  EXPECT_THAT(run({y.data(), kSquare, 4}),
              refused("`y` has rows 4 bytes apart; expected a multiple of 4 from 8"));
  EXPECT_THAT(run({std::as_const(y).data(), kSquare}), refused("the output `y` is read-only"));
  EXPECT_THAT(run({static_cast<void*>(nullptr), kSquare}), refused("`y` is a null pointer"));
}

TEST(PublicGraph, RefusesAValueThatIsYetToBeComputed) {
  Graph graph;
  const Value x = graph.input("x", kSquare);
  Value y;
  EXPECT_THAT([&] { y = x + y; }, refused("add: an operand is an empty Value"));
  EXPECT_THAT([&] { y = y * x; }, refused("a graph has no cycles"));
}

TEST(Numbers, DivideExactly) {
  constexpr Shape kPair{DType::kF32, 1, 2};
  Graph graph;
  const Value x = graph.input("x", kPair);
  graph.output("over", x / 41);
  graph.output("under", 0x1p-140F / x);
  std::array<float, 2> in{41, 0x1p-142F}, over{}, under{};
  graph.compile({.device = "cpu", .threads = 1})
      .run({{"x", {in.data(), kPair}}, {"over", {over.data(), kPair}}, {"under", {under.data(), kPair}}});
  EXPECT_EQ(over[0], 1);
  EXPECT_EQ(under[1], 4);
}

Graph branches(uint32_t count) {
  Graph graph;
  const Value x = graph.input("x", {DType::kF32, 4, 64});
  for (uint32_t i = 0; i < count; ++i) graph.output("y" + std::to_string(i), x * static_cast<float>(i));
  return graph;
}

/// The checker polls once for each fixed amount of its work.
TEST(Compiling, TakesWorkInProportionToTheBranchesOfAnInput) {
  const auto polls = [](uint32_t count) {
    uint32_t calls = 0;
    check_program(parse_program(branches(count).check("h100").program, "program"), [&] { ++calls; });
    return calls;
  };
  const uint32_t few = polls(2000);
  ASSERT_GE(few, 8);
  EXPECT_LE(polls(8000), 4 * (few + 1));
}

TEST(Compiling, EndsWithWhatTheCallerThrowsAtAnyPoll) {
  struct Stop : std::runtime_error {
    using std::runtime_error::runtime_error;
  };
  const Graph graph = branches(100);
  constexpr auto kSchedule = "headrace-schedule 2\nslots 4";
  uint32_t polls = 0;
  graph.check("h100", kSchedule, [&] { ++polls; });
  ASSERT_GT(polls, 13) << "one for each pass, and more";
  for (uint32_t last = 1; last <= polls; ++last) {
    uint32_t calls = 0;
    const auto stop = [&] {
      if (++calls == last) throw Stop("stop");
    };
    EXPECT_THROW(graph.check("h100", kSchedule, stop), Stop) << last;
    EXPECT_EQ(calls, last);
  }
}

TEST(Program, SaysWhyAutoTookNoGpu) {
  Graph g;
  g.output("y", -g.input("x", {DType::kF32, 1, 8}));
  EXPECT_EQ(g.compile({.device = "cpu"}).passed_over(), "");
  const Program program = g.compile({.device = "auto"});
  EXPECT_EQ(program.passed_over().empty(), program.device() != "cpu");
}

}  // namespace
}  // namespace headrace::graph
