// Three tasks take turns on one executor.
#include <headrace/async.h>

#include <array>
#include <cstdio>

using namespace headrace::async;

namespace {

struct Log {
  std::array<int, 9> numbers;
  size_t size;
};

HEADRACE_ASYNC Task<> count_from(int first, Log& log) {
  for (int number = first; number < first + 3; ++number) {
    log.numbers[log.size++] = number;
    co_await yield();
  }
}

HEADRACE_ASYNC Task<Log> take_turns() {
  Log log{};
  co_await when_all(count_from(10, log), count_from(20, log), count_from(30, log));
  co_return log;
}

}  // namespace

int main() {
  Runtime runtime({.executors = 1});
  const Log log = runtime.block_on<take_turns>();

  const bool is_right = log.numbers == std::array{10, 20, 30, 11, 21, 31, 12, 22, 32};
  for (const int number : log.numbers) std::printf("%d ", number);
  std::puts(is_right ? "is right" : "is WRONG");
  return is_right ? 0 : 1;
}
