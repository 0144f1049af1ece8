// A task and a µop program take square roots together, by Newton's method, within one launch. In each step
// the program squares the guesses, and the task improves them.
#include <headrace/async.h>
#include <headrace/async/program.h>

#include <cmath>
#include <cstdio>

using namespace headrace::async;

namespace {

constexpr uint32_t kCount = 64, kSteps = 12;

constexpr std::string_view kSquare = R"(headrace-program 4
arena_bytes 512
input guesses f32[1, 64]
output squares f32[1, 64]
dependency guessed
dependency squared

core 0
memory
  load guesses[:, :] to=f32@0 wait=guessed after=1 send
  store squares[:, :] from=f32@256 signal=squared recv
compute 0
  mul out=f32@256 a=f32@0 b=f32@0 rows=1 cols=64 recv send
)";

/// Leaves the root of i + 1 in guesses[i].
HEADRACE_ASYNC Task<> improve(std::span<float> guesses, std::span<const float> squares, Counter* guessed,
                              Counter* squared) {
  co_await for_each(kCount, [=](uint32_t i) { guesses[i] = 1; });
  for (uint32_t step = 0; step < kSteps; ++step) {
    guessed->signal();
    co_await squared->reaches(step + 1);
    co_await for_each(kCount, [=](uint32_t i) {
      guesses[i] -= (squares[i] - static_cast<float>(i + 1)) / (2 * guesses[i]);
    });
  }
}

}  // namespace

int main() {
  Runtime runtime;
  Program<improve> program(runtime, kSquare);
  const std::span<float> guesses = program.tensor<float>("guesses");
  program.run(kSteps, guesses, program.tensor<float>("squares"), program.dependency("guessed"),
              program.dependency("squared"));

  const std::vector<float> roots = runtime.copy_out(guesses);
  bool is_right = true;
  for (uint32_t i = 0; i < kCount; ++i) is_right &= std::abs(roots[i] - std::sqrt(i + 1)) < 1e-5;
  std::printf("the roots of 1 to %u are %s\n", kCount, is_right ? "right" : "WRONG");
  return is_right ? 0 : 1;
}
