#include "engine/decode.h"

#include <algorithm>

#include "isa/require.h"
#include "models/step.h"

namespace headrace::llm {

std::string not_finite_at(uint32_t position) {
  return fmt::format(
      "the logits at position {} are not finite: a weight is NaN or infinite, or an activation overflowed",
      position);
}

Decode::Decode(Model& model, uint32_t batch, const std::optional<SplitRule>& rule, const Bank* bank,
               uint32_t listed)
    : batch_(batch),
      vocab_(model.config().vocab),
      page_rows_(page_rows(model.config())),
      rule_(rule.value_or(split_rule(model.config(), model.device().machine()))),
      whole_(model, bank,
             decode_graph(model.config(), model.capacity(), batch, 0, adaptation_of(bank, listed)),
             model.traces()) {
  // No lengths gain more than these.
  std::vector<uint32_t> uneven(batch);
  uneven[0] = model.capacity().context - 1 + stretch_from(model.capacity().context - 1);
  if (share_parts(rule_, uneven, page_rows_).empty()) return;
  split_.emplace(
      model, bank,
      decode_graph(model.config(), model.capacity(), batch, rule_.parts, adaptation_of(bank, listed)),
      model.traces());
}

void Decode::run(std::span<const Row> rows, uint32_t steps, const Listener& listener) {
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
    if (!listener(live)) {
      steps = 0;
      return false;
    }
    steps -= 1;
    // The next step would report this too, but only as an index outside the embedding table.
    const size_t lost = std::ranges::find(tokens, ops::kNoToken) - tokens.begin();
    if (lost < rows.size()) throw DeviceError(not_finite_at(rows[lost].sequence->length() - 1));
    return lost == batch_;  // or else an empty row needs a fresh start
  };

  // A large batch changes every few steps, and would cancel its queued launches each time.
  const bool lockstep = batch_ > kMatvecMaxRows ||
                        std::ranges::any_of(rows, [](const Row& row) { return row.logits != nullptr; });
  while (steps > 0) {
    const std::vector<uint32_t> starts = lengths_of(rows);
    const uint32_t stretch = stretch_from(std::ranges::max(starts));
    const std::vector<int32_t> owners =
        split_ ? share_parts(rule_, lengths_of(rows, stretch), page_rows_) : std::vector<int32_t>();
    current_ = owners.empty() ? &whole_ : &*split_;
    std::fill(tokens.begin() + std::ssize(rows), tokens.end(), tokens[0]);
    write_rows(rows, tokens, owners);
    current_->run(
        {.steps = std::min(steps, stretch),
         .lockstep = lockstep,
         .prepare = [&](uint32_t first, uint32_t count) { write_steps(rows, owners, starts, first, count); },
         .collect = collect});
  }
}

std::vector<uint32_t> Decode::lengths_of(std::span<const Row> rows, uint32_t more) const {
  std::vector<uint32_t> lengths(batch_);
  for (size_t i = 0; i < rows.size(); ++i) lengths[i] = rows[i].sequence->length() + more;
  return lengths;
}

void Decode::write_rows(std::span<const Row> rows, std::span<const int32_t> tokens,
                        std::span<const int32_t> owners) {
  std::vector<ops::SampleSettings> settings(batch_);
  std::vector<const Sequence*> sequences;
  for (const Row& row : rows) {
    settings[sequences.size()] = row.settings;
    sequences.push_back(row.sequence);
  }
  current_->write_sequences(sequences);
  current_->write(tensors::kTokens, tokens);
  current_->write(tensors::kSettings, std::as_bytes(std::span(settings)));
  if (owners.empty()) return;
  current_->write(tensors::kOwners, owners);
  for (uint32_t part = 0; part < owners.size(); ++part) {
    if (owners[part] < std::ssize(rows))
      current_->write_pages(tensors::kPartPages, part, *rows[owners[part]].sequence);
  }
}

void Decode::write_steps(std::span<const Row> rows, std::span<const int32_t> owners,
                         std::span<const uint32_t> starts, uint32_t first, uint32_t count) {
  ensure(batch_ - rows.size() <= page_rows_, "the empty rows fit the spare page");
  std::vector<int32_t> positions, slots, spans;
  std::vector<uint32_t> lengths(batch_);
  for (uint32_t step = first; step < first + count; ++step) {
    for (uint32_t i = 0; i < rows.size(); ++i) {
      lengths[i] = starts[i] + step;
      slots.push_back(rows[i].sequence->slot(lengths[i]));
    }
    for (uint32_t i = 0; i < batch_ - rows.size(); ++i)
      slots.push_back(static_cast<int32_t>(PagePool::kSparePage * page_rows_ + i));
    positions.insert(positions.end(), lengths.begin(), lengths.end());
    append_spans(owners, lengths, page_rows_, spans);
  }
  current_->write(tensors::kPositions, positions);
  current_->write(tensors::kSlots, slots);
  if (!owners.empty()) current_->write(tensors::kSpans, spans);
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
