#include "runtime/external_plan.h"

#include <algorithm>

#include "isa/require.h"
#include "runtime/bindings.h"

namespace headrace {
namespace {

constexpr uint64_t kMostStagedBytes = 1 << 20;

/// For each tensor, the bytes in which the kernel moves its rows.
std::vector<uint32_t> units_of(const Program& program) {
  std::vector<uint32_t> units(program.tensors.size());
  std::ranges::transform(program.tensors, units.begin(), [](const TensorDecl& tensor) {
    return tensor.tile != TileShape{} ? kLineBytes : bytes_of(tensor.layout.dtype);
  });
  for (uint32_t number = 0; number < program.codes(); ++number) {
    for (const Uop& uop : program.code(number).memory) {
      if (!uop.is_memory()) continue;
      uint32_t& unit = units[uop.memory.tensor];
      unit = std::max(unit, uop.opcode == Opcode::kStoreTiles ? kLineBytes : kGranuleBytes);
    }
  }
  return units;
}

}  // namespace

std::vector<ExternalUse> plan_external_buffers(const Program& program, const Bindings& bindings) {
  const std::vector<uint32_t> units = units_of(program);
  std::vector<ExternalUse> uses;
  for (size_t id = 0; id < program.tensors.size(); ++id) {
    const TensorDecl& tensor = program.tensors[id];
    if (!is_external(tensor, bindings)) continue;
    const uint32_t element = bytes_of(tensor.layout.dtype);
    const uint64_t row_bytes = uint64_t{tensor.layout.cols} * element;
    const bool is_ragged = row_bytes % units[id] != 0;
    require(
        !is_ragged || tensor.layout.rows * row_bytes <= kMostStagedBytes,
        "`{}` has {} columns; expected a multiple of {}, which a GPU needs of such an array of over {} KiB",
        tensor.name, tensor.layout.cols, units[id] / element, kMostStagedBytes >> 10);
    uses.push_back({id, std::min(units[id], kGranuleBytes), is_ragged});
  }
  return uses;
}

}  // namespace headrace
