// How a GPU can use each of a program's external buffers. Planning this needs no GPU.
#pragma once

#include <vector>

#include "isa/program.h"
#include "runtime/device.h"

namespace headrace {

/// The kernel moves whole granules or lines, and would overrun a row that ends inside one. Such a *ragged*
/// tensor is staged: it is copied to or from a padded buffer in the launch's CUDA stream.
struct ExternalUse {
  size_t tensor;
  uint32_t alignment;  // of the array's start and pitch, unless it is staged
  bool is_staged;
};

/// Has an item for each external tensor. Throws InputError if a ragged one is too large to copy cheaply.
std::vector<ExternalUse> plan_external_buffers(const Program& program, const Bindings& bindings);

}  // namespace headrace
