#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace headrace {

/// One build of the GPU's interpreter.
struct Kernel {
  const void* (*entry)() = nullptr;
  uint32_t streams = 1;
  bool is_wide = false, is_traced = false;
  std::vector<std::string_view> handlers;  // the mnemonics that it can run
};

}  // namespace headrace
