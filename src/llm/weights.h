// The weights of a model: their names in graphs and in checkpoints, and their shapes.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "isa/layout.h"
#include "llm/config.h"

namespace headrace::llm {

constexpr std::string_view kEmbedding = "embedding";
constexpr std::string_view kHead = "head";
constexpr std::string_view kStoredEmbedding = "model.embed_tokens.weight";
constexpr std::string_view kStoredHead = "lm_head.weight";

enum class WeightKind : uint8_t { kMatrix, kBias, kNorm };

/// One bf16 tensor on the device. A weight of the layers has a plane for each, and a vector is one row.
struct Weight {
  std::string name;
  WeightKind kind = WeightKind::kMatrix;
  Layout layout;
  std::vector<std::string> stored_names;  // for each plane
  /// If not zero, the size of the heads that RoPE turns. A checkpoint pairs their outputs i and i + head / 2,
  /// and the device has those side by side, so that any few rows of a product hold whole pairs. Queries and
  /// keys are reordered alike, which leaves their products as they were.
  uint32_t paired_head = 0;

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
