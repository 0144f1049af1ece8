#include "llm/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <set>
#include <utility>

#include "isa/require.h"
#include "llm/json.h"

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

/// Interleaves the two halves of each head.
void pair_up(const Weight& weight, std::span<const std::byte> stored, std::vector<uint16_t>& paired) {
  const size_t width = weight.kind == WeightKind::kMatrix ? weight.layout.cols : 1;
  const size_t output_bytes = width * sizeof(uint16_t);
  paired.resize(stored.size() / sizeof(uint16_t));
  for (size_t output = 0; output < paired.size() / width; ++output)
    std::memcpy(&paired[output * width], &stored[weight.stored_output(output) * output_bytes], output_bytes);
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, Config config, std::function<void()> poll)
    : config_(std::move(config)), poll_(std::move(poll)) {
  const std::filesystem::path index = folder / "model.safetensors.index.json";
  const std::filesystem::path single = folder / "model.safetensors";
  if (is_present(index)) {
    source_ = index.string();
    add_shards(index);
  } else {
    require(is_present(single), "{}: has neither model.safetensors nor model.safetensors.index.json",
            folder.string());
    source_ = single.string();
    add_file(single);
  }
  if (config_.tied) resolve_tie();
  has_fused_experts_ = std::ranges::any_of(
      entries_, [](const auto& entry) { return entry.first.ends_with(".experts.gate_up_proj"); });
  match_weights();
}

void Checkpoint::add_file(const std::filesystem::path& path) {
  poll_();
  const auto file = std::make_shared<const MappedFile>(path);
  for (const auto& [name, tensor] : parse_safetensors(file->bytes(), path.string())) {
    const auto [entry, is_new] = entries_.try_emplace(name, Entry{tensor, path.string(), file});
    require(is_new, "{}: tensor {} is also in {}", path.string(), name, entry->second.source);
  }
}

void Checkpoint::add_shards(const std::filesystem::path& index) {
  const Json shards = Json::parse(MappedFile(index).text(), source_)["weight_map"];
  std::set<std::filesystem::path> added;
  for (const std::string& name : shards.keys()) {
    const std::string shard = shards[name].string();
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      shards[name].refuse("a shard must be a file in the same folder");
    }
    const std::filesystem::path path = index.parent_path() / shard;
    if (added.insert(path).second) add_file(path);
    require(entries_.contains(name), "{}: lacks tensor {}, which the index places there", path.string(),
            name);
  }
}

bool Checkpoint::equal(const Entry& a, const Entry& b) const {
  if (a.tensor.type != b.tensor.type || a.tensor.shape != b.tensor.shape) return false;
  bool same = true;
  for (size_t start = 0; same && start < a.tensor.data.size(); start += kPieceBytes) {
    poll_();
    const size_t size = std::min(kPieceBytes, a.tensor.data.size() - start);
    same = std::memcmp(&a.tensor.data[start], &b.tensor.data[start], size) == 0;
    a.file->release();
    b.file->release();
  }
  return same;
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

void Checkpoint::match_weights() {
  std::set<std::string> used;
  std::set<std::string_view> narrowed;
  for (const Weight& weight : weights_of(config_)) {
    for (const auto& [name, shape, first_row] : all_parts(weight, has_fused_experts_)) {
      const auto found = entries_.find(name);
      require(found != entries_.end(), "{}: tensor {} is missing{}", source_, name,
              name == kStoredHead ? ", and tie_word_embeddings is not set" : "");
      const StoredTensor& tensor = found->second.tensor;
      require(tensor.shape == shape, "{}: tensor {} has shape {}, but config.json implies {}",
              found->second.source, name, tensor.shape, shape);
      if (tensor.type != StoredType::kBf16) narrowed.insert(tensor.type == StoredType::kF16 ? "F16" : "F32");
      used.insert(name);
    }
  }
  for (const auto& [name, entry] : entries_) {
    require(used.contains(name) || may_go_unused(name),
            "{}: tensor {} has no place in the {} model that config.json describes", entry.source, name,
            config_.model_type);
  }
  if (!narrowed.empty()) {
    notices_.push_back(
        fmt::format("{}: {} weights are rounded to bf16", source_, fmt::join(narrowed, " and ")));
  }
}

std::span<const std::byte> Checkpoint::rows_of(const StoredPart& part, size_t row, size_t rows,
                                               std::vector<uint16_t>& narrowed) const {
  const StoredTensor& tensor = entries_.at(part.name).tensor;
  const size_t cols = part.shape.back(), row_bytes = cols * bytes_of(tensor.type);
  const std::span<const std::byte> stored =
      tensor.data.subspan((part.first_row + row) * row_bytes, rows * row_bytes);
  if (tensor.type == StoredType::kBf16) return stored;
  narrowed.resize(rows * cols);
  narrow_to_bf16(tensor.type, stored, narrowed);
  return std::as_bytes(std::span(narrowed));
}

void Checkpoint::upload_band(const Weight& weight, std::span<const StoredPart> parts, uint64_t first_row,
                             Buffer& buffer) const {
  const size_t cols = weight.layout.cols, part_bytes = weight.part_cols() * sizeof(uint16_t);
  const auto piece_rows =
      round_up<size_t>(ceil_div(kPieceBytes, cols * sizeof(uint16_t)), std::max(weight.paired_head, 1U));
  std::set<const MappedFile*> files;
  for (const StoredPart& part : parts) files.insert(entries_.at(part.name).file.get());
  std::vector<uint16_t> narrowed, arranged;
  for (size_t row = 0; row < weight.part_rows(); row += piece_rows) {
    poll_();
    const size_t rows = std::min<size_t>(piece_rows, weight.part_rows() - row);
    std::span<const std::byte> piece;
    for (size_t i = 0; i < parts.size(); ++i) {
      piece = rows_of(parts[i], row, rows, narrowed);
      if (!weight.side_by_side) continue;
      arranged.resize(rows * cols);
      for (size_t own = 0; own < rows; ++own)
        std::memcpy(&arranged[own * cols + i * weight.part_cols()], &piece[own * part_bytes], part_bytes);
    }
    if (weight.paired_head != 0) pair_up(weight, piece, arranged);
    buffer.write(first_row + row, arranged.empty() ? piece : std::as_bytes(std::span(arranged)));
    for (const MappedFile* file : files) file->release();
  }
}

void Checkpoint::upload(const Weight& weight, Buffer& buffer) const {
  const std::vector<StoredPart> parts = all_parts(weight, has_fused_experts_);
  const size_t across = weight.side_by_side ? weight.experts : 1;
  for (size_t band = 0; band < parts.size() / across; ++band)
    upload_band(weight, std::span(parts).subspan(band * across, across), band * weight.part_rows(), buffer);
}

}  // namespace headrace::llm
