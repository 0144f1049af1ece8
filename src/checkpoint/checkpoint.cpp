#include "checkpoint/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "checkpoint/folder.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

constexpr size_t kPieceBytes = 8 << 20;

/// Older checkpoints store RoPE's frequencies, which follow from the config.
bool may_go_unused(std::string_view name) { return name.ends_with("rotary_emb.inv_freq"); }

std::vector<StoredPart> all_parts(const Weight& weight, bool fused) {
  std::vector<StoredPart> parts;
  for (uint32_t plane = 0; plane < weight.layout.planes; ++plane)
    std::ranges::move(weight.stored_parts(plane, fused), std::back_inserter(parts));
  return parts;
}

std::set<std::string> shards_of(const Json& weight_map) {
  std::set<std::string> shards;
  for (const std::string& name : weight_map.keys()) {
    const std::string shard = weight_map[name].string();
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
      weight_map[name].refuse("a shard must be a file in the same folder");
    shards.insert(shard);
  }
  return shards;
}

/// Whether the weights are an index's `shards`, and not model.safetensors. A save into a used folder can
/// leave the earlier index or file behind, and nothing says which is newer. So the file wins only if no shard
/// is there: a few may be the start of a download that is meant to replace it.
bool is_sharded(const std::filesystem::path& folder, const std::set<std::string>& shards) {
  if (!is_present(folder / kWeightsFile)) return true;
  if (shards.contains(std::string(kWeightsFile))) return shards.size() > 1;
  const auto present =
      std::ranges::count_if(shards, [&](const std::string& shard) { return is_present(folder / shard); });
  require(present == 0,
          "{}: has both {} and {} with {} of its {} shards, which may hold different weights; delete the one "
          "that "
          "is out of date",
          folder.string(), kWeightsFile, kIndexFile, present, shards.size());
  return false;
}

/// Interleaves the two halves of each head.
void pair_up(const Weight& weight, std::span<const uint16_t> stored, std::span<uint16_t> paired) {
  const size_t width = weight.kind == WeightKind::kMatrix ? weight.layout.cols : 1;
  for (size_t output = 0; output < paired.size() / width; ++output)
    std::copy_n(&stored[weight.stored_output(output) * width], width, &paired[output * width]);
}

/// The first `count` elements of a buffer that only grows.
template <class T>
std::span<T> first_of(std::vector<T>& buffer, size_t count) {
  if (buffer.size() < count) buffer = std::vector<T>(count);
  return std::span(buffer).first(count);
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, Config config, std::function<void()> poll)
    : config_(std::move(config)), poll_(std::move(poll)) {
  const std::filesystem::path index = folder / kIndexFile;
  const std::optional<Json> weight_map =
      is_present(index) ? std::optional(Json::parse(read_text(index), index.string())["weight_map"])
                        : std::nullopt;
  if (weight_map && is_sharded(folder, shards_of(*weight_map))) {
    source_ = index.string();
    add_shards(folder, *weight_map);
  } else {
    source_ = model_file(folder, kWeightsFile).string();
    add_file(source_);
  }
  if (config_.tied) resolve_tie();
  has_fused_experts_ = std::ranges::any_of(
      entries_, [](const auto& entry) { return entry.first.ends_with(".experts.gate_up_proj"); });
  match_weights();
}

void Checkpoint::add_file(const std::filesystem::path& path) {
  poll_();
  const auto file = std::make_shared<const InputFile>(path);
  for (const auto& [name, tensor] : read_safetensors(*file)) {
    const auto [entry, is_new] = entries_.try_emplace(canonical_name(name), Entry{name, tensor, file});
    require(is_new, "{}: tensor {} is also in {}, as {}", path.string(), name, entry->second.file->name(),
            entry->second.name);
  }
}

void Checkpoint::add_shards(const std::filesystem::path& folder, const Json& weight_map) {
  for (const std::string& shard : shards_of(weight_map)) add_file(folder / shard);
  for (const std::string& name : weight_map.keys()) {
    require(entries_.contains(canonical_name(name)), "{}: lacks tensor {}, which the index places there",
            (folder / weight_map[name].string()).string(), name);
  }
}

bool Checkpoint::equal(const Entry& a, const Entry& b) const {
  if (a.tensor.type != b.tensor.type || a.tensor.shape != b.tensor.shape) return false;
  constexpr size_t kComparedBytes = 256 << 10;  // both stay in the cache
  std::string of_a, of_b;
  for (uint64_t start = 0; start < a.tensor.bytes; start += kComparedBytes) {
    poll_();
    of_a.resize(std::min<uint64_t>(kComparedBytes, a.tensor.bytes - start));
    of_b.resize(of_a.size());
    a.file->read(a.tensor.offset + start, std::as_writable_bytes(std::span(of_a)));
    b.file->read(b.tensor.offset + start, std::as_writable_bytes(std::span(of_b)));
    if (of_a != of_b) return false;
  }
  return true;
}

/// A tied table may be stored under either name or both. If the two differ, transformers keeps both.
void Checkpoint::resolve_tie() {
  const auto head = entries_.find(kStoredHead);
  if (head == entries_.end()) return;
  const auto [embedding, was_absent] = entries_.try_emplace(std::string(kStoredEmbedding), head->second);
  if (was_absent || equal(embedding->second, head->second)) {
    entries_.erase(head);
    return;
  }
  config_.tied = false;
  notices_.push_back(
      fmt::format("{}: {} differs from {}, so both are used although tie_word_embeddings is set", source_,
                  kStoredHead, kStoredEmbedding));
}

/// Shows a tensor that may be the missing one under another name.
void Checkpoint::refuse_missing(const std::string& name, const std::set<std::string>& expected) const {
  const std::string ending = name.starts_with("model.") ? name.substr(name.find('.') + 1) : name;
  std::string stray;
  for (const auto& [canonical, entry] : entries_) {
    if (expected.contains(canonical) || may_go_unused(canonical)) continue;
    if (stray.empty() || (canonical.ends_with(ending) && !stray.ends_with(ending))) stray = entry.name;
  }
  refuse("{}: tensor {} is missing{}{}", source_, name,
         name == kStoredHead ? ", and tie_word_embeddings is not set" : "",
         stray.empty() ? "" : fmt::format("; there is a tensor {}, which has no place", stray));
}

void Checkpoint::match_weights() {
  std::vector<StoredPart> parts;
  for (const Weight& weight : weights_of(config_))
    std::ranges::move(all_parts(weight, has_fused_experts_), std::back_inserter(parts));
  std::set<std::string> expected;
  for (const StoredPart& part : parts) expected.insert(part.name);

  std::set<std::string_view> narrowed;
  for (const StoredPart& part : parts) {
    const auto found = entries_.find(part.name);
    if (found == entries_.end()) refuse_missing(part.name, expected);
    const auto& [name, tensor, file] = found->second;
    require(tensor.shape == part.shape, "{}: tensor {} has shape {}, but config.json implies {}",
            file->name(), name, tensor.shape, part.shape);
    if (tensor.type != StoredType::kBf16) narrowed.insert(tensor.type == StoredType::kF16 ? "F16" : "F32");
  }
  for (const auto& [name, entry] : entries_) {
    require(expected.contains(name) || may_go_unused(name),
            "{}: tensor {} has no place in the {} model that config.json describes", entry.file->name(),
            entry.name, config_.model_type);
  }
  if (!narrowed.empty()) {
    notices_.push_back(
        fmt::format("{}: {} weights are rounded to bf16", source_, fmt::join(narrowed, " and ")));
  }
}

void Checkpoint::read_rows(const StoredPart& part, size_t row, std::span<uint16_t> out) {
  const Entry& entry = entries_.at(part.name);
  const StoredType type = entry.tensor.type;
  const uint64_t offset = entry.tensor.offset + (part.first_row + row) * part.shape.back() * bytes_of(type);
  if (type == StoredType::kBf16) return entry.file->read(offset, std::as_writable_bytes(out));
  const std::span<std::byte> stored = first_of(stored_, out.size() * bytes_of(type));
  entry.file->read(offset, stored);
  narrow_to_bf16(type, stored, out);
}

void Checkpoint::upload_band(const Weight& weight, std::span<const StoredPart> parts, uint64_t first_row,
                             Buffer& buffer) {
  const size_t cols = weight.layout.cols, part_cols = weight.part_cols();
  const auto piece_rows =
      round_up<size_t>(ceil_div(kPieceBytes, cols * sizeof(uint16_t)), std::max(weight.paired_head, 1U));
  const bool is_rearranged = weight.side_by_side || weight.paired_head != 0;
  for (size_t row = 0; row < weight.part_rows(); row += piece_rows) {
    poll_();
    const size_t rows = std::min<size_t>(piece_rows, weight.part_rows() - row);
    const std::span<uint16_t> narrowed = first_of(narrowed_, rows * part_cols),
                              piece = is_rearranged ? first_of(arranged_, rows * cols) : narrowed;
    for (size_t i = 0; i < parts.size(); ++i) {
      read_rows(parts[i], row, narrowed);
      if (!weight.side_by_side) continue;
      for (size_t own = 0; own < rows; ++own)
        std::copy_n(&narrowed[own * part_cols], part_cols, &piece[own * cols + i * part_cols]);
    }
    if (weight.paired_head != 0) pair_up(weight, narrowed, piece);
    buffer.write(first_row + row, std::as_bytes(piece));
  }
}

void Checkpoint::upload(const Weight& weight, Buffer& buffer) {
  const std::vector<StoredPart> parts = all_parts(weight, has_fused_experts_);
  const size_t across = weight.side_by_side ? weight.experts : 1;
  for (size_t band = 0; band < parts.size() / across; ++band)
    upload_band(weight, std::span(parts).subspan(band * across, across), band * weight.part_rows(), buffer);
}

}  // namespace headrace::llm
