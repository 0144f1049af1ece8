// Any text is refused with an InputError, or gives a program that prints and reads back the same.
#include "isa/require.h"
#include "isa/text.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace headrace;
  Program program;
  try {
    program = parse_program({reinterpret_cast<const char*>(data), size}, "input");
  } catch (const InputError&) {
    return 0;
  }
  ensure(parse_program(to_text(program), "printed") == program, "the text form reads back to the same words");
  return 0;
}
