#include "engine/decode.h"

#include <algorithm>

#include "isa/require.h"
#include "ops/matvec/op.h"

namespace headrace::llm {

std::string not_finite_at(uint32_t position) {
  return fmt::format(
      "the logits at position {} are not finite: a weight is NaN or infinite, or an activation overflowed",
      position);
}

Decode::Decode(Model& model, uint32_t batch, const std::optional<SplitRule>& rule,
               const StepExtension& extension)
    : batch_(batch),
      vocab_(model.config().vocab),
      page_rows_(page_rows(model.config())),
      rule_(rule.value_or(split_rule(model.config(), model.device().machine()))),
      unsplit_(model, {.sequences = batch}, extension, model.traces()) {
  // Splits gain the most when one sequence fills the context and the others are empty.
  std::vector<uint32_t> uneven(batch);
  uneven[0] = model.capacity().context - 1 + multi_step_limit(model.capacity().context - 1);
  if (assign_splits(rule_, uneven, page_rows_).empty()) return;
  split_.emplace(model, StepShape{.sequences = batch, .kv_splits = rule_.splits}, extension, model.traces());
}

void Decode::run(std::span<const Row> rows, uint32_t steps, const TokenCallback& on_tokens) {
  ensure(!rows.empty() && rows.size() <= batch_, "the rows fit the batch");
  std::vector<int32_t> tokens(batch_);
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i].sequence->reserve(rows[i].sequence->length() + steps);
    tokens[i] = rows[i].token;
  }
  const std::span<const int32_t> live = std::span(tokens).first(rows.size());
  const auto collect = [&](uint32_t /*step*/) {
    for (size_t i = 0; i < rows.size(); ++i) rows[i].sequence->append(tokens[i]);
    read_results(rows, tokens);
    if (!on_tokens(live)) {
      steps = 0;
      return false;
    }
    steps -= 1;
    // The next step would report this too, but only as an index outside the embedding table.
    const size_t failed = std::ranges::find(tokens, ops::kNoToken) - tokens.begin();
    if (failed < rows.size()) throw DeviceError(not_finite_at(rows[failed].sequence->length() - 1));
    return failed == batch_;  // if a padding row failed, the run starts again
  };

  // A large batch changes every few steps, and would cancel its queued launches each time.
  const bool lockstep = batch_ > ops::kMatvecMaxRows ||
                        std::ranges::any_of(rows, [](const Row& row) { return row.logits != nullptr; });
  while (steps > 0) {
    const std::vector<uint32_t> starts = lengths_of(rows);
    const uint32_t limit = multi_step_limit(std::ranges::max(starts));
    const std::vector<int32_t> sequence_ids =
        split_ ? assign_splits(rule_, lengths_of(rows, limit), page_rows_) : std::vector<int32_t>();
    current_ = sequence_ids.empty() ? &unsplit_ : &*split_;
    std::fill(tokens.begin() + std::ssize(rows), tokens.end(), tokens[0]);
    write_rows(rows, tokens, sequence_ids);
    current_->run({.steps = std::min(steps, limit),
                   .lockstep = lockstep,
                   .prepare = [&](uint32_t first,
                                  uint32_t count) { write_steps(rows, sequence_ids, starts, first, count); },
                   .collect = collect});
  }
}

std::vector<uint32_t> Decode::lengths_of(std::span<const Row> rows, uint32_t more) const {
  std::vector<uint32_t> lengths(batch_);
  for (size_t i = 0; i < rows.size(); ++i) lengths[i] = rows[i].sequence->length() + more;
  return lengths;
}

void Decode::write_rows(std::span<const Row> rows, std::span<const int32_t> tokens,
                        std::span<const int32_t> sequence_ids) {
  std::vector<ops::SampleSettings> settings(batch_);
  std::vector<const Sequence*> sequences;
  for (const Row& row : rows) {
    settings[sequences.size()] = row.settings;
    sequences.push_back(row.sequence);
  }
  current_->write_sequences(sequences);
  current_->write(tensors::kTokens, tokens);
  current_->write(tensors::kSettings, std::as_bytes(std::span(settings)));
  if (sequence_ids.empty()) return;
  current_->write(tensors::kSplitSequences, sequence_ids);
  for (uint32_t split = 0; split < sequence_ids.size(); ++split) {
    if (sequence_ids[split] < std::ssize(rows))
      current_->write_pages(tensors::kSplitPages, split, *rows[sequence_ids[split]].sequence);
  }
}

void Decode::write_steps(std::span<const Row> rows, std::span<const int32_t> sequence_ids,
                         std::span<const uint32_t> starts, uint32_t first, uint32_t count) {
  ensure(batch_ - rows.size() <= kMaxBatch / 2, "the padding rows fit the null pages");
  std::vector<int32_t> positions, kv_slots, spans;
  std::vector<uint32_t> lengths(batch_);
  for (uint32_t step = first; step < first + count; ++step) {
    for (uint32_t i = 0; i < rows.size(); ++i) {
      lengths[i] = starts[i] + step;
      kv_slots.push_back(rows[i].sequence->kv_slot(lengths[i]));
    }
    for (uint32_t i = 0; i < batch_ - rows.size(); ++i)
      kv_slots.push_back(static_cast<int32_t>(PagePool::kNullPage * page_rows_ + i));
    positions.insert(positions.end(), lengths.begin(), lengths.end());
    append_spans(sequence_ids, lengths, page_rows_, spans);
  }
  current_->write(tensors::kPositions, positions);
  current_->write(tensors::kKvSlots, kv_slots);
  if (!sequence_ids.empty()) current_->write(tensors::kSplitSpans, spans);
}

void Decode::read_results(std::span<const Row> rows, std::span<int32_t> tokens) {
  current_->read(tensors::kSampled, 0, std::as_writable_bytes(tokens));
  for (uint32_t i = 0; i < rows.size(); ++i) {
    if (rows[i].logits == nullptr) continue;
    rows[i].logits->resize(rows[i].logits->size() + vocab_);
    current_->read(tensors::kLogits, i, std::as_writable_bytes(std::span(*rows[i].logits).last(vocab_)));
  }
}

std::vector<float> Decode::logits(std::span<const Row> rows) {
  std::vector<float> result;
  std::vector<Row> asking(rows.begin(), rows.end());
  for (Row& row : asking) row.logits = &result;
  run(asking, 1, [](std::span<const int32_t>) { return true; });
  return result;
}

}  // namespace headrace::llm
