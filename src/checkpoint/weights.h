// The weights of a model: their names in graphs and in checkpoints, and their shapes.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "isa/layout.h"

namespace headrace::llm {

constexpr std::string_view kEmbedding = "embedding";
constexpr std::string_view kHead = "head";
constexpr std::string_view kStoredEmbedding = "model.embed_tokens.weight";
constexpr std::string_view kStoredHead = "lm_head.weight";

/// The name that a stored tensor has in the bare causal model. Drops what wrappers such as DDP, FSDP,
/// torch.compile and PEFT add, and restores the `model.` that a base model lacks.
std::string canonical_name(std::string_view stored);

enum class WeightKind : uint8_t { kMatrix, kBias, kNorm };

/// Where a checkpoint has a plane of a weight, or an expert's part of one.
struct StoredPart {
  std::string name;
  std::vector<uint64_t> shape;  // of that whole tensor
  uint64_t first_row = 0;
};

/// One bf16 tensor on the device. A weight of the layers has a plane for each layer that has it.
/// A vector is one row.
struct Weight {
  std::string name;
  WeightKind kind = WeightKind::kMatrix;
  Layout layout;
  std::vector<std::string> stored_names;  // for each plane
  /// If not zero, the size of the heads that RoPE turns. A checkpoint pairs their outputs i and i + head / 2,
  /// and the device has those side by side, so that any few rows of a product hold whole pairs. Queries and
  /// keys are reordered alike, which leaves their products as they were.
  uint32_t paired_head = 0;

  /// If not zero, a plane has the matrices of this many experts, one below the other or side by side. Its
  /// stored name is then that of their module.
  uint32_t experts = 0;
  bool side_by_side = false;

  /// With `fused`, one tensor has all experts of a layer, and their gate and up projections together.
  std::vector<StoredPart> stored_parts(uint32_t plane, bool fused = false) const;
  uint32_t part_rows() const { return experts == 0 || side_by_side ? layout.rows : layout.rows / experts; }
  uint32_t part_cols() const { return side_by_side ? layout.cols / experts : layout.cols; }

  bool is_projection() const { return name.ends_with("_weight"); }

  /// The checkpoint's number for one of the device's outputs.
  size_t stored_output(size_t output) const {
    if (paired_head == 0) return output;
    const size_t i = output % paired_head;
    return output - i + i / 2 + i % 2 * paired_head / 2;
  }

  /// Without the layout's padding.
  uint64_t bytes() const { return layout.total_rows() * layout.cols * bytes_of(layout.dtype); }
};

std::vector<Weight> weights_of(const Config& config);

/// The room for adapters, all together.
struct BankShape {
  uint32_t ranks = 0;
  std::set<std::string> weights;  // the projections that they change

  bool operator==(const BankShape&) const = default;
};

inline std::string shrink_of(const std::string& weight) { return weight + "_shrink"; }
inline std::string expand_of(const std::string& weight) { return weight + "_expand"; }

/// The shrink [ranks, inputs] and the expand [ranks, outputs] of each such projection.
std::vector<Weight> factors_of(const Config& config, const BankShape& bank);

}  // namespace headrace::llm
