// Any text is refused with an InputError, or gives a trace that can be summarised, drawn and written.
#include "isa/require.h"
#include "trace/file.h"
#include "trace/picture.h"
#include "trace/summary.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace headrace;
  std::unique_ptr<trace::Timeline> timeline;
  try {
    timeline = trace::read_file({reinterpret_cast<const char*>(data), size}, "input");
  } catch (const InputError&) {
    return 0;
  }
  if (timeline->length() > 0) trace::draw(*timeline, {0, timeline->length()});
  ensure(to_text(*trace::read_file(write_file(*timeline), "written")) == to_text(*timeline),
         "a trace reads back the same");
  return 0;
}
