#pragma once

#include <string_view>
#include <vector>

#include "runtime/cuda/launch.h"
#include "runtime/device.h"

namespace headrace::gpu {

/// The host's copy of Launch::tensors and Launch::maps.
class TensorTables {
 public:
  /// No tensor has memory at first.
  explicit TensorTables(const Program& program);

  void point(size_t id, std::string_view name, Borrowed memory);

  /// Whether the copy engine reads or writes the tensor by a map, and so in whole lines.
  bool is_mapped(size_t id) const { return tensors_[id].tile != TileShape{} || takes_panels_[id]; }

  const std::vector<LinkedTensor>& tensors() const { return tensors_; }
  const std::vector<TensorMap>& maps() const { return maps_; }

 private:
  std::vector<LinkedTensor> tensors_;
  std::vector<TensorMap> maps_;
  std::vector<bool> takes_panels_;
};

}  // namespace headrace::gpu
