// The safetensors files of a model's folder, and how they become weights on a device.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"
#include "runtime/device.h"

namespace headrace::llm {

constexpr std::string_view kStoredEmbedding = "model.embed_tokens.weight";
constexpr std::string_view kStoredHead = "lm_head.weight";

class Checkpoint {
 public:
  /// Opens model.safetensors, or the shards that model.safetensors.index.json lists. Throws InputError if the
  /// folder has both. Every method calls `poll` between small pieces of work, and it may throw.
  Checkpoint(const std::filesystem::path& folder, std::function<void()> poll);

  /// Treats the embedding and the head as one tensor, which may be stored under either name or both. If the
  /// two differ, it keeps both as transformers does, and returns false.
  bool tie_head();

  /// Throws InputError unless the files hold exactly these weights.
  void match(std::span<const Weight> weights, std::string_view model_type);

  /// Copies a matched weight to the device a piece at a time, so that the host never holds more than a piece.
  /// Throws InputError if its file has changed since it was opened.
  void upload(const Weight& weight, Buffer& buffer);

  const std::vector<std::string>& notices() const { return notices_; }

 private:
  bool equal(const FileTensor& a, const FileTensor& b) const;
  [[noreturn]] void refuse_missing(const std::string& name, const std::set<std::string>& expected) const;
  /// Reads whole rows of a slice, from `row` on, as bf16. Nothing else decodes a stored weight.
  void read_rows(const Slice& slice, size_t row, std::span<uint16_t> out);
  /// Uploads slices that lie side by side on the device.
  void upload_band(const Weight& weight, std::span<const Slice> slices, uint64_t first_row, Buffer& buffer);

  std::function<void()> poll_;
  std::string source_;  // the index, or the only file
  TensorIndex tensors_;
  bool stacks_experts_ = false;
  std::vector<std::string> notices_;
  // A piece as the file has it, in bf16, and in the device's order. They are kept to avoid page faults.
  std::vector<std::byte> stored_;
  std::vector<uint16_t> narrowed_, arranged_;
};

}  // namespace headrace::llm
