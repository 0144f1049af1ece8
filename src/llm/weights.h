// The weights of a model: their names in graphs and in checkpoints, and their shapes.
#pragma once

#include <cstdint>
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

  /// Without the layout's padding.
  uint64_t bytes() const { return layout.total_rows() * layout.cols * bytes_of(layout.dtype); }
};

std::vector<Weight> weights_of(const Config& config);

}  // namespace headrace::llm
