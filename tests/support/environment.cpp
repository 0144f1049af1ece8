// Linked into every test program, to keep it from the user's program cache and machine description.
#include <cstdlib>

namespace {

[[gnu::constructor]] void isolate() {
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread before main()
  setenv("HEADRACE_CACHE", "", 1);  // which turns the cache off
  unsetenv("HEADRACE_MACHINE");
  // NOLINTEND(concurrency-mt-unsafe)
}

}  // namespace
