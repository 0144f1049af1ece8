// What a model's config says of how its matrices are quantised.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "isa/encoding.h"

namespace headrace::llm {

/// The convention by which a checkpoint names and arranges its quantised tensors.
enum class Method : uint8_t { kNone, kFp8, kCompressedTensors, kModelOpt, kAwq, kGptq, kGptqV2, kMxfp4 };

/// What a quantised weight is stored as.
enum class Codes : uint8_t { kFp8, kInt4, kMxfp4, kNvfp4 };

/// One way to quantise a matrix.
struct Scheme {
  static constexpr uint32_t kAll = 0;

  Codes codes = Codes::kFp8;
  uint32_t group_rows = 1, group_cols = kAll;  // the weights that share a scale
  bool needs_zero_points = false;

  /// The encoding that takes such codes as they are.
  Encoding encoding() const;

  bool operator==(const Scheme&) const = default;
};

struct Quantisation {
  struct Rule {
    std::function<bool(const std::string& module)> matches;
    std::optional<Scheme> scheme;  // empty: those modules are not quantised
  };

  Method method = Method::kNone;
  /// All that the config states. A checkpoint's own headers say which of them a tensor has, if any.
  std::vector<Scheme> schemes;
  /// For use without a checkpoint. The first that matches counts.
  std::vector<Rule> rules;

  /// The scheme that the config gives to a linear layer, such as model.layers.0.mlp.up_proj.
  std::optional<Scheme> scheme_of(const std::string& module) const;
};

/// Reads config.json's statement. Throws InputError, naming the key, for whatever is not built.
Quantisation parse_quantisation(const Json& config);

/// Likewise for ModelOpt, AutoGPTQ and AutoAWQ, which may leave config.json as it was, and write a file of
/// their own.
Quantisation read_quantisation_files(const std::filesystem::path& folder);

}  // namespace headrace::llm
