// A store to another device's memory. Two devices each give an x, and each gets the other's.
//
// A device's `outbox` is the other's `inbox`. Both are i32, of the shape of x, and zero at first. A word
// holds the complement of a float from when it is sent until it is taken, so it is its own flag.
#pragma once

#include <headrace/operator.h>

#include <algorithm>
#include <atomic>

namespace example {

using namespace headrace;  // NOLINT(google-global-names-in-headers)

struct Exchange {
  static constexpr auto kName = "exchange";
  static constexpr std::array kInputs{"x", "outbox", "inbox"};

  static Shape infer(op::Shapes in, DType /*result*/) {
    const Shape box{DType::kI32, in[0].rows, in[0].cols};
    op::expect(in[1] == box && in[2] == box, "`outbox` and `inbox` to be i32, of the shape of `x`");
    return in[0];
  }

  // It sends all of the piece before it takes any, or the two devices would wait for each other.
  static bool store(op::Store& on) {
    const auto [first_row, rows, first_col, cols] = on.piece;
    const uint32_t words = rows * cols;
    for (; on.progress < 2 * words; ++on.progress) {
      const bool sends = on.progress < words;
      const uint32_t row = on.progress % words / cols, col = on.progress % cols;
      const std::atomic_ref word(on.links[sends ? 0 : 1].as<uint32_t>(first_row + row)[first_col + col]);
      const uint32_t held = word.load(std::memory_order_relaxed);
      if (sends ? held != 0 : held == 0) return false;

      // The one float whose complement is zero goes as another NaN.
      word.store(sends ? std::max(~bits_as<uint32_t>(on.in.get(row, col)), 1U) : 0,
                 std::memory_order_relaxed);
      if (!sends) on.out.set(row, col, bits_as<float>(~held));
    }
    return true;
  }
};

}  // namespace example
