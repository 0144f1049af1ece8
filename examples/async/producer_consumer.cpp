// A producer loads tiles and sums them, and a consumer, which may be on another SM, keeps a running total.
// The channel between them has room for four sums, so the producer can get no further ahead than that.
#include <headrace/async.h>

#include <cstdio>
#include <numeric>

using namespace headrace::async;

namespace {

constexpr uint32_t kTile = 1024, kTiles = 100, kColumns = 32;

using Sums = Channel<int, 4>;

HEADRACE_ASYNC Task<> produce(std::span<const int> numbers, Sums& sums) {
  Slot slot = co_await Slot::acquire();
  int* const tile = slot.data<int>();
  for (size_t first = 0; first < numbers.size(); first += kTile) {
    co_await slot.load_constant(numbers.subspan(first, kTile));
    // Each lane sums a column into its top.
    co_await for_each(kColumns, [tile](uint32_t column) {
      for (uint32_t i = column + kColumns; i < kTile; i += kColumns) tile[column] += tile[i];
    });
    co_await sums.send(std::accumulate(tile, tile + kColumns, 0));
  }
  sums.close();
}

HEADRACE_ASYNC Task<> consume(std::span<const int> numbers, std::span<int> totals) {
  Sums sums;
  spawn(produce(numbers, sums));
  int total = 0;
  size_t tile = 0;
  while (const std::optional<int> sum = co_await sums.receive()) totals[tile++] = total += *sum;
}

}  // namespace

int main() {
  std::vector<int> numbers(kTiles * kTile);
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<int>(i * i % 101);

  Runtime runtime({.executors = 2, .slots = 1, .slot_bytes = kTile * sizeof(int)});
  const std::span<int> totals = runtime.copy_in(std::vector<int>(kTiles));
  runtime.block_on<consume>(runtime.copy_in(numbers), totals);

  std::partial_sum(numbers.begin(), numbers.end(), numbers.begin());
  std::vector<int> expected;
  for (size_t end = kTile; end <= numbers.size(); end += kTile) expected.push_back(numbers[end - 1]);
  const bool is_right = runtime.copy_out(totals) == expected;
  std::printf("the running totals of %u tiles are %s\n", kTiles, is_right ? "right" : "WRONG");
  return is_right ? 0 : 1;
}
