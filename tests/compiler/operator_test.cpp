// Each operator's lowering and handlers against its reference, with the execution units together and apart.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "compiler/case.h"
#include "compiler/compile.h"
#include "graph/op.h"
#include "ops/attention/op.h"
#include "ops/attention_rows/op.h"
#include "ops/attention_span/op.h"
#include "ops/elementwise/op.h"
#include "ops/gather/op.h"
#include "ops/matvec/op.h"
#include "ops/merge/op.h"
#include "ops/resize_heads/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"
#include "support/devices.h"

namespace headrace {
namespace {

using enum DType;

class Operators : public DeviceTest {
 protected:
  void expect_match(const Case& c, float tolerance) {
    Machine machine = device().machine();
    c.expect_match(device(), machine, tolerance);
    machine.cores = 1;
    c.expect_match(device(), machine, tolerance);
    machine.streams = 2;
    c.expect_match(device(), machine, tolerance);
  }

  /// Compiles the node of this name in each way that its operator offers, and adds their labels to `labels`.
  /// The evaluator sees the graph as it was before.
  void expect_each_cut_to_match(const Case& c, const std::string& name, float tolerance,
                                std::set<std::string>& labels) {
    const Node& node = *std::ranges::find(c.graph.nodes(), name, &Node::name);
    for (const Decomposition& offered : node.op->decompositions()) {
      SCOPED_TRACE(offered.label);
      labels.insert(offered.label);
      const CompileOptions options{.pinned = {{name, {.decomposition = offered.label}}}, .refine = false};
      Machine machine = device().machine();
      c.expect_match(device(), compile(c.graph, machine, options), tolerance);
      machine.cores = 1;
      machine.streams = 2;
      c.expect_match(device(), compile(c.graph, machine, options), tolerance);
    }
  }
};
HEADRACE_ON_EVERY_DEVICE(Operators);

TEST_P(Operators, Elementwise) {
  for (const auto& [rows, cols] : {std::pair{1U, 1U}, {3U, 13U}, {2U, 1001U}, {40U, 72U}}) {
    Case c;
    const Value a = c.random(kBf16, rows, cols), b = c.random(kF32, rows, cols, 30),
                row = c.random(kF32, 1, cols);
    c.output(ops::add(c.graph, a, b, kF32));
    c.output(ops::mul(c.graph, a, row, kF32));
    c.output(ops::swiglu(c.graph, ops::add(c.graph, b, row, kF32), a, kF32));
    c.output(ops::cast(c.graph, b, kBf16));
    expect_match(c, 1e-4F);  // one element alone can be a silu far out on its tail
  }
}

TEST_P(Operators, Gather) {
  Case c;
  const Value indices = c.integers(5, {6, 0, 6, 3, 1});
  c.output(ops::gather(c.graph, c.random(kBf16, 7, 101), indices));
  c.output(ops::gather(c.graph, c.integers(7, {-1, 1, 2, 3, 4, 5, INT32_MIN}), indices));
  expect_match(c, 0);
}

TEST_P(Operators, RmsNorm) {
  struct Size {
    uint32_t rows, cols, group;
  };
  for (const auto [rows, cols, group] :
       {Size{1, 4096, 4096}, {3, 577, 577}, {1, 3, 3}, {2, 384, 128}, {17, 1280, 64}}) {
    SCOPED_TRACE(fmt::format("{} x {} in groups of {}", rows, cols, group));
    Case c;
    c.output(ops::rms_norm(c.graph, c.random(kBf16, rows, cols), c.random(kF32, 1, group), 0.1F, kF32));
    c.output(ops::rms_norm(c.graph, c.random(kF32, rows, cols), c.random(kBf16, 1, group), 1e-6F, kF32));
    expect_match(c, kFloatTolerance);
  }
}

TEST_P(Operators, RmsNormAllInBf16) {
  // Groups in whole granules have a path of their own on the GPU, which the last two must not take.
  for (const auto& [rows, cols, group] : {std::array{1U, 4096U, 4096U},
                                          {1, 8, 8},
                                          {3, 2056, 2056},
                                          {2, 384, 128},
                                          {17, 1280, 64},
                                          {2, 580, 580},
                                          {1, 7, 7}}) {
    SCOPED_TRACE(fmt::format("{} x {} in groups of {}", rows, cols, group));
    Case c;
    c.output(ops::rms_norm(c.graph, c.random(kBf16, rows, cols), c.random(kBf16, 1, group), 0.1F, kBf16));
    expect_match(c, kBf16Tolerance);
  }
}

TEST_P(Operators, RmsNormsAddedToAResidualStream) {
  for (const auto& [type, rows, cols] :
       {std::tuple{kBf16, 1U, 5376U}, {kBf16, 3, 576}, {kBf16, 70, 256}, {kF32, 2, 577}, {kBf16, 1, 7}}) {
    SCOPED_TRACE(fmt::format("{} x {}", rows, cols));
    Case c;
    Value total = c.random(type, rows, cols);
    for (const bool is_first : {true, false}) {
      const Value gain =
          ops::rms_norm(c.graph, total, c.random(kBf16, 1, cols), 0.1F, type, {.plus_one = true});
      ops::NormOptions options{.plus_one = is_first, .addend = total};
      if (!is_first) options.scalar = c.random(kF32, 1, 1);
      total = ops::rms_norm(c.graph, gain, c.random(kBf16, 1, cols), 0.1F, type, options);
    }
    c.output(total);
    expect_match(c, type == kBf16 ? kBf16Tolerance : kFloatTolerance);
  }
}

TEST_P(Operators, RopeAtNearAndFarPositions) {
  for (const uint32_t head : {16U, 64U, 128U}) {
    Case c;
    const Value frequencies = c.random(kF32, 1, head / 2, 0.5F);
    c.output(ops::rope(c.graph, c.random(kF32, 4, 11 * head), c.integers(4, {0, 1, 4097, 131071}),
                       frequencies, kF32));
    expect_match(c, kFloatTolerance);
  }
}

TEST_P(Operators, RopeOfAdjacentPairsInStripsThatCutHeads) {
  for (const uint32_t head : {16U, 48U, 128U}) {
    Case c;
    const Value frequencies = c.random(kF32, 1, head / 2, 0.5F);
    const auto rotate = [&](Value x, Value positions) {
      c.output(ops::rope(c.graph, x, positions, frequencies, kF32, ops::Pairs::kAdjacent));
    };
    rotate(c.random(kBf16, 4, 11 * head), c.integers(4, {0, 1, 4097, 131071}));
    rotate(ops::matvec(c.graph, c.random(kBf16, 1, 64), c.random(kBf16, 3 * head, 64), kF32),
           c.integers(1, {77}));
    expect_match(c, kFloatTolerance);
  }
}

TEST(Rope, OfAdjacentPairsIsThatOfHalvesWithTheColumnsInterleaved) {
  constexpr uint32_t kHead = 32, kCols = 2 * kHead;
  const auto interleaved = [](std::vector<float> row) {
    const std::vector<float> halves = row;
    for (uint32_t col = 0; col < kCols; ++col)
      row[col] = halves[col - col % kHead + col % 2 * kHead / 2 + col % kHead / 2];
    return row;
  };
  Case c;
  const Value x = c.random(kF32, 1, kCols), y = c.random(kF32, 1, kCols);
  const Value position = c.integers(1, {9}), frequencies = c.random(kF32, 1, kHead / 2);
  c.data(y) = interleaved(c.data(x));
  c.graph.output("halves", ops::rope(c.graph, x, position, frequencies, kF32));
  c.graph.output("adjacent", ops::rope(c.graph, y, position, frequencies, kF32, ops::Pairs::kAdjacent));
  const HostTensors results = c.evaluated();
  EXPECT_THAT(results.at("adjacent"),
              testing::Pointwise(testing::FloatEq(), interleaved(results.at("halves"))));
}

TEST_P(Operators, Matvec) {
  struct Size {
    uint32_t rows, n, k;
  };
  for (const auto [rows, n, k] : {Size{1, 24, 2048},
                                  {1, 301, 576},
                                  {1, 17, 7},
                                  {2, 150, 1025},
                                  {7, 77, 900},
                                  {8, 72, 4864},
                                  {9, 40, 100},
                                  {16, 139, 2100},
                                  {35, 20, 1500},
                                  {1, 16, 70001}}) {
    SCOPED_TRACE(fmt::format("{} x {} x {}", rows, n, k));
    Case c;
    c.output(ops::matvec(c.graph, c.random(kBf16, rows, k), c.random(kBf16, n, k), kF32));
    expect_match(c, kFloatTolerance);
  }
}

TEST_P(Operators, MatvecInEachDecomposition) {
  std::set<std::string> labels;
  for (const auto& [rows, n, k] :
       {std::array{1U, 24U, 8200U}, {2, 17, 2048}, {3, 150, 3100}, {9, 139, 100}, {19, 40, 2100}}) {
    SCOPED_TRACE(fmt::format("{} x {} x {}", rows, n, k));
    const DType result = rows == 2 ? kBf16 : kF32;
    Case c;
    c.output(ops::matvec(c.graph, c.random(kBf16, rows, k), c.random(kBf16, n, k), result));
    expect_each_cut_to_match(c, "matvec", result == kBf16 ? kBf16Tolerance : kFloatTolerance, labels);
  }
  EXPECT_THAT(labels, testing::IsSupersetOf({"along M", "in blocks of 128", "along K in 2", "along K in 8"}));
}

struct AttentionSize {
  uint32_t kv_heads, group;
  ops::AttentionOptions options;
  std::vector<int32_t> starts;         // of each sequence's rows
  std::vector<int32_t> owners, spans;  // if the attention is in parts
  bool has_sinks = false;
  uint32_t together = 1;            // the rows that share each part
  std::optional<uint32_t> nan_row;  // of the new values
};

/// Pages are shuffled, and every position that the step may not see holds NaN.
Case attention_case(const AttentionSize& size, DType type = kBf16) {
  ops::AttentionOptions options = size.options;
  const uint32_t head = options.head, window = options.window, span = options.span;
  const auto sequences = static_cast<uint32_t>(size.starts.size());
  const uint32_t rows = sequences * span, page_rows = ops::attention_tile(head).rows,
                 cols = 2 * size.kv_heads * head;
  const uint32_t own_pages = ceil_div(std::ranges::max(size.starts) + span, page_rows);
  std::vector<int32_t> pages(size_t{sequences} * own_pages), positions, slots;
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(rows));
  const auto slot_of = [&](uint32_t sequence, uint32_t position) {
    return pages[sequence * own_pages + position / page_rows] * page_rows + position % page_rows;
  };

  Case c;
  const Value data = c.random(type, sequences * own_pages * page_rows, cols);
  for (uint32_t sequence = 0; sequence < sequences; ++sequence) {
    const auto start = static_cast<uint32_t>(size.starts[sequence]);
    for (uint32_t position = 0; position < own_pages * page_rows; ++position) {
      if (position < start && (window == 0 || position + window > start)) continue;
      std::fill_n(&c.data(data)[size_t{slot_of(sequence, position)} * cols], cols, NAN);
    }
    for (uint32_t position = start; position < start + span; ++position) {
      positions.push_back(static_cast<int32_t>(position));
      slots.push_back(static_cast<int32_t>(slot_of(sequence, position)));
    }
  }
  const ops::KvCache cache{data, c.integers(sequences, pages), c.integers(rows, positions),
                           c.integers(rows, slots)};
  const Value k = c.random(kBf16, rows, cols / 2), v = c.random(kBf16, rows, cols / 2);
  const Value q = c.random(kBf16, rows, size.group * cols / 2, 2);
  if (size.nan_row) std::fill_n(&c.data(v)[size_t{*size.nan_row} * cols / 2], cols / 2, NAN);
  if (size.has_sinks) options.sinks = c.random(kF32, 1, size.kv_heads * size.group, 4);
  if (span > ops::kAttentionMaxFresh) {
    c.output(ops::attention_rows(c.graph, q, k, v, cache, options));
  } else if (size.owners.empty()) {
    c.output(ops::attention(c.graph, q, k, v, cache, options));
  } else {
    std::vector<int32_t> part_pages;
    for (const int32_t owner : size.owners)
      std::copy_n(&pages[size_t{own_pages} * (owner / span)], own_pages, std::back_inserter(part_pages));
    const auto count = static_cast<uint32_t>(size.owners.size());
    const ops::KvSplits parts{c.integers(count, part_pages), c.integers(count, size.spans),
                              c.integers(count, size.owners)};
    const Value results = size.together == 1
                              ? ops::attention_part(c.graph, q, k, v, cache, parts, options)
                              : ops::attention_span(c.graph, q, k, v, cache, parts, options, size.together);
    c.output(ops::merge(c.graph, results, parts.owners, rows, head, {size.together, size.group}));
  }
  ops::append(c.graph, k, v, cache, head);
  return c;
}

void expect_parts_to_give_the_whole(const AttentionSize& size) {
  const auto result = [](const Case& c) { return c.evaluated().at(c.graph.tensors().back().name); };
  const Case whole =
      attention_case({size.kv_heads, size.group, size.options, size.starts, {}, {}, size.has_sinks});
  EXPECT_THAT(result(attention_case(size)), testing::Pointwise(testing::FloatNear(0x1p-6F), result(whole)));
}

TEST_P(Operators, AttentionInPartsIsAttention) {
  // Spans that start inside a page, that are empty, and whose owners come in any order.
  const std::vector<AttentionSize> sizes{
      {2, 4, {.head = 64}, {300}, {0, 0, 0, 0}, {64, 0, 70, 64, 70, 70, 300, 70}},
      {1, 11, {.head = 128}, {0, 100, 33}, {0, 1, 2, 1, 0, 1}, {0, 0, 0, 0, 33, 0, 100, 45, 0, 0, 45, 0}},
      {2, 3, {.head = 64, .soft_cap = 3}, {90}, {0, 0}, {0, 0, 90, 0}, true},
      // Each row of a span is a query, which also sees the rows before it.
      {2,
       4,
       {.head = 128, .span = 2},
       {70, 0},
       {0, 1, 2, 3, 1, 0},
       {70, 32, 64, 0, 0, 0, 0, 0, 70, 64, 32, 0}},
      {1, 2, {.head = 64, .window = 2, .span = 3}, {9}, {0, 1, 2, 0}, {9, 9, 9, 9, 9, 9, 9, 8}, true},
  };
  for (const AttentionSize& size : sizes) {
    expect_match(attention_case(size), kBf16Tolerance);
    expect_match(attention_case(size, DType::kFp8), kBf16Tolerance);
    expect_parts_to_give_the_whole(size);
  }
}

TEST_P(Operators, AttentionInPartsThatRowsShare) {
  // Four teams, with a short one or not, two teams, and one. A span may have two runs.
  const std::vector<AttentionSize> sizes{
      {2, 4, {.head = 128, .span = 8}, {700}, {0, 0, 0}, {70, 0, 70, 70, 700, 70}, false, 8},
      {1, 7, {.head = 64, .span = 3}, {0, 333}, {0, 0, 3, 3}, {0, 0, 0, 0, 333, 45, 45, 0}, true, 3},
      {3, 3, {.head = 64, .span = 6, .soft_cap = 3}, {90}, {0, 3}, {90, 0, 90, 0}, true, 3},
      {2, 1, {.head = 128, .span = 2}, {33, 1}, {0, 2}, {33, 0, 1, 0}, true, 2},
      {1, 4, {.head = 64, .span = 16}, {130}, {0, 0, 8, 8}, {0, 0, 130, 0, 64, 0, 130, 64}, false, 8},
  };
  for (const AttentionSize& size : sizes) {
    SCOPED_TRACE(fmt::format("case {}", &size - sizes.data()));
    expect_parts_to_give_the_whole(size);
    for (const DType type : {kBf16, DType::kFp8}) {
      Machine machine = device().machine();
      attention_case(size, type).expect_match(device(), machine, kBf16Tolerance);
      AttentionSize poisoned = size;
      poisoned.nan_row = size.options.span / 3;
      attention_case(poisoned, type).expect_match(device(), machine, kBf16Tolerance);
      machine.cores = 1;
      attention_case(size, type).expect_match(device(), machine, kBf16Tolerance);
    }
  }
}

TEST_P(Operators, AttentionAndAppend) {
  const std::vector<AttentionSize> sizes{
      {2, 4, {.head = 64}, {0, 1, 15, 16, 63, 64, 65, 129}},
      {1, 7, {.head = 128}, {0, 31, 32, 33, 1100}},
      {3, 1, {.head = 64, .window = 8}, {6, 7, 8, 20, 70, 200}},
      {1, 3, {.head = 128, .window = 100}, {50, 99, 100, 333}},
      {1, 11, {.head = 64, .span = 16}, {0, 60}},
      {2, 8, {.head = 128, .window = 5, .span = 16}, {27}},
      {1, 2, {.head = 64, .window = 1, .span = 3}, {0, 9}},
      // On one core, a µop takes several KV heads.
      {8, 4, {.head = 128}, {0, 17, 128, 400}},
      {7, 2, {.head = 64, .window = 150, .span = 2}, {1, 64, 333}},
      {2, 9, {.head = 64}, {70}},
      {8, 8, {.head = 64, .window = 128}, {0, 200}, {}, {}, true},
      {2, 11, {.head = 128, .scale = 0.2F, .soft_cap = 5}, {0, 90}, {}, {}, true},
  };
  for (const AttentionSize& size : sizes) {
    SCOPED_TRACE(fmt::format("case {}", &size - sizes.data()));
    expect_match(attention_case(size), kBf16Tolerance);
    expect_match(attention_case(size, DType::kFp8), kBf16Tolerance);
  }
}

TEST_P(Operators, AttentionOfWideHeads) {
  // The fresh keys fall to each warp of a round, and to a round of their own.
  const std::vector<AttentionSize> sizes{
      {2, 2, {.head = 256}, {0, 1, 17, 48, 49, 64, 65, 330}},
      {1, 6, {.head = 256, .window = 70, .span = 3}, {5, 90, 119, 200}},
      {2, 1, {.head = 256, .soft_cap = 4}, {0, 100}, {}, {}, true},
      {2, 8, {.head = 512, .scale = 0.03F}, {0, 16, 17, 32, 150}},
      {1, 9, {.head = 512, .window = 20, .span = 16}, {36, 70}, {}, {}, true},
      {2, 6, {.head = 256}, {40, 0, 33}, {0, 1, 2, 0}, {40, 32, 0, 0, 33, 0, 32, 0}},
      {2, 6, {.head = 256}, {210}, {0, 0, 0}, {32, 0, 115, 32, 210, 115}},
      {1, 8, {.head = 512, .scale = 0.03F}, {0, 70}, {0, 1, 1, 0}, {0, 0, 70, 50, 50, 0, 0, 0}, true},
      {1, 8, {.head = 512, .span = 2, .scale = 0.03F}, {40}, {0, 1, 1}, {40, 0, 40, 32, 32, 0}},
      {1, 2, {.head = 256, .span = 2}, {40}, {0, 1, 1}, {40, 0, 40, 32, 32, 0}},
  };
  for (const AttentionSize& size : sizes) {
    SCOPED_TRACE(fmt::format("case {}", &size - sizes.data()));
    for (const DType type : {kBf16, DType::kFp8}) {
      Machine machine = device().machine();
      attention_case(size, type).expect_match(device(), machine, kBf16Tolerance, 2);
      machine.cores = 1;
      attention_case(size, type).expect_match(device(), machine, kBf16Tolerance, 2);
    }
  }
}

TEST_P(Operators, ResizeHeads) {
  for (const auto& [rows, from, to] : {std::array{1U, 96U, 128U}, {5, 128, 80}, {70, 16, 64}}) {
    Case c;
    c.output(ops::resize_heads(c.graph, c.random(kBf16, rows, 3 * from), from, to));
    expect_match(c, 0);
  }
}

TEST_P(Operators, RopeWithScalingAndFrequenciesByRow) {
  for (const auto& [rows, pairs] : {std::pair{3U, ops::Pairs::kHalves}, {70, ops::Pairs::kAdjacent}}) {
    Case c;
    std::vector<int32_t> positions(rows);
    for (int32_t& position : positions) position = static_cast<int32_t>(c.below(40));
    const Value frequencies = c.random(kF32, rows, 32);
    std::fill_n(c.data(frequencies).begin() + 20, 12, 0.0F);
    c.output(ops::rope(c.graph, c.random(kF32, rows, 1024), c.integers(rows, positions), frequencies, kF32,
                       pairs, {.gain = 1.5F, .growth = 0.1F, .period = 8}));
    expect_match(c, kFloatTolerance);
  }
}

TEST_P(Operators, AttentionOfManyRows) {
  // On either side of a page, a block of keys and a panel. What the cache holds outside the history is NaN.
  const std::vector<AttentionSize> sizes{
      {1, 2, {.head = 128, .span = 17}, {0}},
      {2, 1, {.head = 64, .span = 129}, {1}},
      {1, 4, {.head = 128, .span = 256}, {96}},
      {1, 2, {.head = 128, .span = 65}, {161}},
      {1, 3, {.head = 64, .span = 127}, {191}},
      {1, 2, {.head = 128, .window = 1, .span = 64}, {33}},
      {1, 2, {.head = 128, .window = 70, .span = 300}, {110}},
      {2, 2, {.head = 64, .window = 200, .span = 200}, {270}},
      {2, 2, {.head = 64, .span = 70, .soft_cap = 3}, {9}, {}, {}, true},
      {2, 1, {.head = 256, .span = 161}, {70}},
      {1, 2, {.head = 256, .window = 40, .span = 200, .soft_cap = 4}, {95}, {}, {}, true},
      {2, 1, {.head = 512, .span = 33, .scale = 0.03F}, {0}},
      {1, 2, {.head = 512, .window = 90, .span = 140}, {101}, {}, {}, true},
  };
  for (const AttentionSize& size : sizes) {
    SCOPED_TRACE(fmt::format("case {}", &size - sizes.data()));
    const Case c = attention_case(size);
    Machine machine = device().machine();
    c.expect_match(device(), machine, kBf16Tolerance, 2);
    machine.cores = 2;
    c.expect_match(device(), machine, kBf16Tolerance, 2);
    attention_case(size, DType::kFp8).expect_match(device(), machine, kBf16Tolerance, 2);
  }
}

/// From the format's definition: a sign, four bits of exponent with a bias of 7, and three of mantissa.
float e4m3_value(uint32_t code) {
  const int exponent = static_cast<int>(code >> 3 & 15);
  const auto mantissa = static_cast<float>(code & 7);
  const float size = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return (code & 0x7F) == 0x7F ? NAN : std::copysign(size, code < 0x80 ? 1.0F : -1.0F);
}

TEST_P(Operators, CastToFp8RoundsToEvenAndSaturates) {
  std::vector<float> given{449, 464, 1e30F, INFINITY, NAN}, wanted{448, 448, 448, 448, NAN};
  for (uint32_t code = 0; code < 0x7E; ++code) {
    const float low = e4m3_value(code), high = e4m3_value(code + 1), tie = (low + high) / 2;
    given.insert(given.end(), {low, std::nextafter(tie, low), tie, std::nextafter(tie, high)});
    wanted.insert(wanted.end(), {low, low, code % 2 == 0 ? low : high, high});
  }
  const size_t cols = given.size();
  for (size_t col = 0; col < cols; ++col) {
    given.push_back(-given[col]);
    wanted.push_back(-wanted[col]);
  }
  Case c;
  const Value x = c.random(kF32, 2, cols), narrow = ops::cast(c.graph, x, DType::kFp8);
  c.data(x) = given;
  c.graph.output("narrow", narrow);
  c.graph.output("f32", ops::cast(c.graph, narrow, kF32));
  c.graph.output("bf16", ops::cast(c.graph, narrow, kBf16));
  for (const HostTensors& results : {c.evaluated(), c.run(device(), device().machine())}) {
    for (const char* name : {"narrow", "f32", "bf16"})
      EXPECT_THAT(results.at(name), testing::Pointwise(testing::NanSensitiveFloatEq(), wanted)) << name;
  }
  EXPECT_THROW(ops::add(c.graph, narrow, narrow, kF32), InputError);
}

TEST_P(Operators, AttentionReadsEveryFp8Value) {
  // The one cached key outweighs the fresh ones entirely, so the result is its value.
  constexpr uint32_t kHead = 128;
  for (const uint32_t span : {1, 17}) {
    Case c = attention_case({2, 1, {.head = kHead, .span = span}, {1}}, DType::kFp8);
    const Node attended = *std::ranges::find_if(c.graph.nodes(), &std::vector<Sink>::size, &Node::sinks);
    std::ranges::fill(c.data(attended.inputs[ops::kQ]), 1.0F);
    std::vector<float> wanted;
    for (uint32_t i = 0; i < 2 * kHead; ++i) {
      wanted.push_back(e4m3_value(i));
      float* const key = &c.data(attended.inputs[ops::kCache])[i / kHead * 2 * kHead + i % kHead];
      key[0] = 448;
      key[kHead] = wanted.back();
    }
    const std::vector<float> result = c.run(device(), device().machine()).at(c.graph.tensors().back().name);
    EXPECT_THAT(std::span(result).first(wanted.size()),
                testing::Pointwise(testing::NanSensitiveFloatEq(), wanted));
  }
}

TEST_P(Operators, AttentionInEachDecomposition) {
  const std::vector<AttentionSize> sizes{
      {2, 4, {.head = 64}, {0, 65, 129}},
      {3, 6, {.head = 128, .window = 40}, {100}},
      {1, 16, {.head = 64, .window = 5, .span = 3}, {27}},
  };
  std::set<std::string> labels;
  for (const AttentionSize& size : sizes) {
    SCOPED_TRACE(fmt::format("case {}", &size - sizes.data()));
    expect_each_cut_to_match(attention_case(size), "attention", kBf16Tolerance, labels);
  }
  EXPECT_THAT(labels, testing::IsSupersetOf(
                          {"by heads, 1 at a time", "by heads, 3 at a time", "by heads, 8 at a time"}));
}

}  // namespace
}  // namespace headrace
