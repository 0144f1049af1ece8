// Measures tasks on the first card against the same work written without them, and checks all results.
#include "measure.cuh"

#include <cstdio>
#include <exception>

#include "pipeline.cuh"
#include "switching.cuh"
#include "traversal.cuh"

int main() try {
  using namespace headrace;
  gpu::Card card(0);
  fmt::print("{}\n", static_cast<const char*>(card.properties().name));
  bench::compare_switches();
  const bool streams = bench::compare_pipelines(card), traverses = bench::compare_traversals(card);
  if (!streams) std::puts("a pipeline's result is WRONG");
  if (!traverses) std::puts("a traversal's result is WRONG");
  return streams && traverses ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
