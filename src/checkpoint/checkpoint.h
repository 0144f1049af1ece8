// The safetensors files of a model's folder.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/input_file.h"
#include "base/json.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weights.h"
#include "runtime/device.h"

namespace headrace::llm {

class Checkpoint {
 public:
  /// Opens model.safetensors, or the shards that model.safetensors.index.json lists. Throws InputError if the
  /// folder has both, or unless they hold exactly the weights of `config`. `poll` is called between small
  /// pieces of work, here and in upload(), and may throw.
  Checkpoint(const std::filesystem::path& folder, Config config, std::function<void()> poll);

  /// The given config, but untied if the files hold a head that differs from their embedding.
  const Config& config() const { return config_; }
  const std::vector<std::string>& notices() const { return notices_; }

  /// Copies a weight to the device a piece at a time, so that the host never holds more than a piece.
  /// Throws InputError if its file has changed since it was opened.
  void upload(const Weight& weight, Buffer& buffer);

 private:
  struct Entry {
    std::string name;  // as stored
    StoredTensor tensor;
    std::shared_ptr<const InputFile> file;
  };

  void add_file(const std::filesystem::path& path);
  void add_shards(const std::filesystem::path& folder, const Json& weight_map);
  bool equal(const Entry& a, const Entry& b) const;
  void resolve_tie();
  void match_weights();
  [[noreturn]] void refuse_missing(const std::string& name, const std::set<std::string>& expected) const;
  /// Reads whole rows of a part, from `row` on, as bf16.
  void read_rows(const StoredPart& part, size_t row, std::span<uint16_t> out);
  /// For the parts that lie side by side.
  void upload_band(const Weight& weight, std::span<const StoredPart> parts, uint64_t first_row,
                   Buffer& buffer);

  Config config_;
  std::function<void()> poll_;
  std::string source_;                                 // the index, or the only file
  std::map<std::string, Entry, std::less<>> entries_;  // by canonical_name()
  bool has_fused_experts_ = false;
  std::vector<std::string> notices_;
  // A piece as the file has it, in bf16, and in the device's order. They are kept to spare page faults.
  std::vector<std::byte> stored_;
  std::vector<uint16_t> narrowed_, arranged_;
};

}  // namespace headrace::llm
