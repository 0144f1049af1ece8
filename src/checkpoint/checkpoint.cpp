#include "checkpoint/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "base/json.h"
#include "checkpoint/folder.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

constexpr size_t kPieceBytes = 8 << 20;

/// Older checkpoints store RoPE's frequencies, which follow from the config.
bool may_go_unused(std::string_view name) { return name.ends_with("rotary_emb.inv_freq"); }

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
          "that is out of date",
          folder.string(), kWeightsFile, kIndexFile, present, shards.size());
  return false;
}

/// Interleaves the two halves of each head.
void interleave_heads(const Weight& weight, std::span<const uint16_t> stored, std::span<uint16_t> paired) {
  const size_t width = weight.is_vector() ? 1 : weight.layout.cols;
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

Checkpoint::Checkpoint(const std::filesystem::path& folder, std::function<void()> poll)
    : poll_(std::move(poll)) {
  const std::filesystem::path index = folder / kIndexFile;
  const std::optional<Json> weight_map =
      is_present(index) ? std::optional(Json::read(index)["weight_map"]) : std::nullopt;
  if (!weight_map || !is_sharded(folder, shards_of(*weight_map))) {
    source_ = model_file(folder, kWeightsFile).string();
    add_tensors(source_, tensors_);
    return;
  }
  source_ = index.string();
  for (const std::string& shard : shards_of(*weight_map)) {
    poll_();
    add_tensors(folder / shard, tensors_);
  }
  for (const std::string& name : weight_map->keys()) {
    require(tensors_.contains(canonical_name(name)), "{}: lacks tensor {}, which the index places there",
            (folder / (*weight_map)[name].string()).string(), name);
  }
}

bool Checkpoint::equal(const FileTensor& a, const FileTensor& b) const {
  if (a.type != b.type || a.shape != b.shape) return false;
  constexpr size_t kComparedBytes = 256 << 10;  // both stay in the cache
  std::string of_a, of_b;
  for (uint64_t start = 0; start < a.bytes; start += kComparedBytes) {
    poll_();
    of_a.resize(std::min<uint64_t>(kComparedBytes, a.bytes - start));
    of_b.resize(of_a.size());
    a.file->read(a.offset + start, std::as_writable_bytes(std::span(of_a)));
    b.file->read(b.offset + start, std::as_writable_bytes(std::span(of_b)));
    if (of_a != of_b) return false;
  }
  return true;
}

bool Checkpoint::tie_head() {
  const auto head = tensors_.find(kStoredHead);
  if (head == tensors_.end()) return true;
  const auto [embedding, was_absent] = tensors_.try_emplace(std::string(kStoredEmbedding), head->second);
  if (was_absent || equal(embedding->second, head->second)) {
    tensors_.erase(head);
    return true;
  }
  notices_.push_back(
      fmt::format("{}: {} differs from {}, so both are used although tie_word_embeddings is set", source_,
                  kStoredHead, kStoredEmbedding));
  return false;
}

/// The message also names a tensor that may be the missing one under another name.
void Checkpoint::refuse_missing(const std::string& name, const std::set<std::string>& expected) const {
  const std::string ending = name.starts_with("model.") ? name.substr(name.find('.') + 1) : name;
  std::string stray;
  for (const auto& [canonical, entry] : tensors_) {
    if (expected.contains(canonical) || may_go_unused(canonical)) continue;
    if (stray.empty() || (canonical.ends_with(ending) && !stray.ends_with(ending))) stray = entry.name;
  }
  refuse("{}: tensor {} is missing{}{}", source_, name,
         name == kStoredHead ? ", and tie_word_embeddings is not set" : "",
         stray.empty() ? "" : fmt::format("; there is a tensor {}, which has no place", stray));
}

void Checkpoint::match(std::span<const Weight> weights, std::string_view model_type) {
  stacks_experts_ = std::ranges::any_of(weights, [&](const Weight& weight) {
    return weight.experts != 0 && tensors_.contains(weight.planes[0].tensor());
  });
  std::vector<Slice> slices;
  for (const Weight& weight : weights)
    std::ranges::move(weight.slices(stacks_experts_), std::back_inserter(slices));
  std::set<std::string> expected;
  for (const Slice& slice : slices) expected.insert(slice.tensor());

  std::set<std::string_view> narrowed;
  for (const Slice& slice : slices) {
    const auto found = tensors_.find(slice.tensor());
    if (found == tensors_.end()) refuse_missing(slice.tensor(), expected);
    const FileTensor& tensor = found->second;
    tensor.require_shape(slice.shape, "config.json implies");
    if (tensor.type != StoredType::kBf16) narrowed.insert(tensor.type == StoredType::kF16 ? "F16" : "F32");
  }
  for (const auto& [name, tensor] : tensors_) {
    require(expected.contains(name) || may_go_unused(name),
            "{}: tensor {} has no place in the {} model that config.json describes", tensor.file->name(),
            tensor.name, model_type);
  }
  if (!narrowed.empty()) {
    notices_.push_back(
        fmt::format("{}: {} weights are rounded to bf16", source_, fmt::join(narrowed, " and ")));
  }
}

void Checkpoint::read_rows(const Slice& slice, size_t row, std::span<uint16_t> out) {
  const FileTensor& tensor = tensors_.at(slice.tensor());
  const StoredType type = tensor.type;
  const uint64_t offset = tensor.offset + (slice.first_row + row) * slice.shape.back() * bytes_of(type);
  if (type == StoredType::kBf16) return tensor.file->read(offset, std::as_writable_bytes(out));
  const std::span<std::byte> stored = first_of(stored_, out.size() * bytes_of(type));
  tensor.file->read(offset, stored);
  narrow_to_bf16(type, stored, out);
}

void Checkpoint::upload_band(const Weight& weight, std::span<const Slice> slices, uint64_t first_row,
                             Buffer& buffer) {
  const size_t cols = weight.layout.cols, slice_cols = weight.slice_cols();
  const auto piece_rows =
      round_up<size_t>(ceil_div(kPieceBytes, cols * sizeof(uint16_t)), std::max(weight.rope_head_dim, 1U));
  const bool is_rearranged = weight.side_by_side || weight.rope_head_dim != 0;
  for (size_t row = 0; row < weight.slice_rows(); row += piece_rows) {
    poll_();
    const size_t rows = std::min<size_t>(piece_rows, weight.slice_rows() - row);
    const std::span<uint16_t> narrowed = first_of(narrowed_, rows * slice_cols),
                              piece = is_rearranged ? first_of(arranged_, rows * cols) : narrowed;
    for (size_t i = 0; i < slices.size(); ++i) {
      read_rows(slices[i], row, narrowed);
      if (!weight.side_by_side) continue;
      for (size_t own = 0; own < rows; ++own)
        std::copy_n(&narrowed[own * slice_cols], slice_cols, &piece[own * cols + i * slice_cols]);
    }
    if (weight.rope_head_dim != 0) interleave_heads(weight, narrowed, piece);
    buffer.write(first_row + row, std::as_bytes(piece));
  }
}

void Checkpoint::upload(const Weight& weight, Buffer& buffer) {
  const std::vector<Slice> slices = weight.slices(stacks_experts_);
  const size_t across = weight.side_by_side ? weight.experts : 1;
  for (size_t band = 0; band < slices.size() / across; ++band)
    upload_band(weight, std::span(slices).subspan(band * across, across), band * weight.slice_rows(), buffer);
}

}  // namespace headrace::llm
