// The declaration of a weight: its shape on the device, and the rows of checkpoint tensors that fill it. How
// those rows are encoded and read is up to the Checkpoint.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "isa/layout.h"

namespace headrace::llm {

/// Consecutive rows of the checkpoint's tensor `module`.`parameter`.
struct Slice {
  std::string module, parameter;
  std::vector<uint64_t> shape;  // of the whole tensor
  uint64_t first_row = 0;

  std::string tensor() const { return module + "." + parameter; }
};

/// kLinear is the matrix of a linear layer, which adapters may change. kMatrix is any other.
enum class WeightKind : uint8_t { kLinear, kMatrix, kBias, kNorm };

/// One bf16 tensor on the device, with a plane for each layer that has the weight. A vector is one row.
struct Weight {
  std::string name;  // in graphs and programs
  WeightKind kind = WeightKind::kMatrix;
  Layout layout;
  std::vector<Slice> planes;

  /// If not zero, RoPE rotates the outputs in heads of this size. Checkpoints pair output i with i + half a
  /// head. The device puts each pair side by side, so that any strip of a matmul holds whole pairs. Queries
  /// and keys are reordered alike, which leaves the attention scores unchanged.
  uint32_t rope_head_dim = 0;

  /// If not zero, a plane holds the matrices of this many experts, one below the other or side by side. Its
  /// slice then names the tensor [experts, rows, cols] that stacks them. Checkpoints may instead have a
  /// module `expert_module` in each expert.
  uint32_t experts = 0;
  bool side_by_side = false;
  std::string expert_module;

  bool is_vector() const { return kind == WeightKind::kBias || kind == WeightKind::kNorm; }
  uint32_t slice_rows() const { return experts == 0 || side_by_side ? layout.rows : layout.rows / experts; }
  uint32_t slice_cols() const { return side_by_side ? layout.cols / experts : layout.cols; }
  /// The size without the layout's padding.
  uint64_t bytes() const { return layout.total_rows() * layout.cols * bytes_of(layout.dtype); }

  /// A slice for each plane, or for each expert of each plane.
  std::vector<Slice> slices(bool stacked_experts = false) const {
    if (experts == 0) return planes;
    std::vector<Slice> all;
    for (const Slice& stack : planes) {
      for (uint64_t i = 0; i < experts; ++i) {
        const std::string own = stack.module + "." + std::to_string(i) + "." + expert_module;
        all.push_back(stacked_experts ? stack : Slice{own, "weight", {slice_rows(), slice_cols()}});
        if (stacked_experts) all.back().first_row += i * stack.shape[1];
      }
    }
    return all;
  }

  /// The checkpoint's number for one of the device's outputs.
  size_t stored_output(size_t output) const {
    if (rope_head_dim == 0) return output;
    const size_t i = output % rope_head_dim;
    return output - i + i / 2 + i % 2 * rope_head_dim / 2;
  }
};

}  // namespace headrace::llm
