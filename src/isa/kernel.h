#pragma once

#include <cstdint>
#include <vector>

namespace headrace {

/// One build of the GPU's interpreter.
struct Kernel {
  const void* (*entry)() = nullptr;
  uint32_t streams = 1;
  bool is_wide = false, is_traced = false;
  std::vector<uint32_t> handlers;  // the opcodes that it can run, as it numbers them
};

}  // namespace headrace
