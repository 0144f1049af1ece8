#include "llm/decode.h"

#include <algorithm>

#include "isa/require.h"
#include "llm/architecture.h"

namespace headrace::llm {
namespace {

/// Parts are shared out again whenever the longest sequence reaches a multiple of this. So the sharing, and
/// with it every bit of a result, depends on the lengths alone and not on where a run began.
constexpr uint32_t kStretchSteps = 256;

std::vector<uint32_t> lengths_of(std::span<const Decode::Row> rows, uint32_t more = 0) {
  std::vector<uint32_t> lengths;
  for (const Decode::Row& row : rows) lengths.push_back(row.sequence->length() + more);
  return lengths;
}

}  // namespace

Decode::Decode(Model& model, uint32_t batch, const std::optional<SplitRule>& rule)
    : batch_(batch),
      vocab_(model.config().vocab),
      page_rows_(page_rows(model.config())),
      rule_(rule.value_or(split_rule(model.config(), model.device().machine()))),
      whole_(model, decode_graph(model.config(), model.capacity(), batch), model.traces()) {
  // No lengths gain more than these.
  std::vector<uint32_t> uneven(batch);
  uneven[0] = round_up(model.capacity().context, kStretchSteps);
  if (share_parts(rule_, uneven, page_rows_).empty()) return;
  split_.emplace(model, decode_graph(model.config(), model.capacity(), batch, rule_.parts), model.traces());
}

void Decode::run(std::span<const Row> rows, uint32_t steps, const Listener& listener,
                 std::vector<float>* logits) {
  ensure(rows.size() == batch_, "every row of the batch has a sequence");
  std::vector<int32_t> tokens;
  for (const Row& row : rows) {
    row.sequence->reserve(row.sequence->length() + steps);
    tokens.push_back(row.token);
  }
  const auto collect = [&] {
    for (uint32_t i = 0; i < batch_; ++i) rows[i].sequence->append(tokens[i]);
    read_results(rows, tokens, logits);
    return listener(tokens);
  };

  while (steps > 0) {
    const uint32_t stretch = kStretchSteps - std::ranges::max(lengths_of(rows)) % kStretchSteps;
    const std::vector<int32_t> owners =
        split_ ? share_parts(rule_, lengths_of(rows, stretch), page_rows_) : std::vector<int32_t>();
    current_ = owners.empty() ? &whole_ : &*split_;
    write_rows(rows, tokens, owners);
    const std::vector<uint32_t> starts = lengths_of(rows);
    const Pipeline::Job job{
        .steps = std::min(steps, stretch),
        .lockstep = logits != nullptr,
        .prepare = [&](uint32_t first, uint32_t count) { write_steps(rows, owners, starts, first, count); },
        .collect = [&](uint32_t /*step*/) { return collect(); }};
    if (!current_->run(job)) return;
    steps -= job.steps;
  }
}

void Decode::write_rows(std::span<const Row> rows, std::span<const int32_t> tokens,
                        std::span<const int32_t> owners) {
  std::vector<ops::SampleSettings> settings;
  for (uint32_t i = 0; i < batch_; ++i) {
    current_->write_pages(tensors::kPages, i, *rows[i].sequence);
    settings.push_back(rows[i].settings);
  }
  current_->write(tensors::kTokens, tokens);
  current_->write(tensors::kSettings, std::as_bytes(std::span(settings)));
  if (owners.empty()) return;
  current_->write(tensors::kOwners, owners);
  for (uint32_t part = 0; part < owners.size(); ++part)
    current_->write_pages(tensors::kPartPages, part, *rows[owners[part]].sequence);
}

void Decode::write_steps(std::span<const Row> rows, std::span<const int32_t> owners,
                         std::span<const uint32_t> starts, uint32_t first, uint32_t count) {
  std::vector<int32_t> positions, slots, spans;
  std::vector<uint32_t> lengths(batch_);
  for (uint32_t step = first; step < first + count; ++step) {
    for (uint32_t i = 0; i < batch_; ++i) {
      lengths[i] = starts[i] + step;
      positions.push_back(static_cast<int32_t>(lengths[i]));
      slots.push_back(rows[i].sequence->slot(lengths[i]));
    }
    append_spans(owners, lengths, page_rows_, spans);
  }
  current_->write(tensors::kPositions, positions);
  current_->write(tensors::kSlots, slots);
  if (!owners.empty()) current_->write(tensors::kSpans, spans);
}

void Decode::read_results(std::span<const Row> rows, std::span<int32_t> tokens, std::vector<float>* logits) {
  current_->read(tensors::kSampled, std::as_writable_bytes(tokens));
  for (uint32_t i = 0; i < batch_; ++i) {
    // The next step would report this too, but only as an index outside the embedding table.
    if (tokens[i] != ops::kNoToken) continue;
    throw DeviceError(
        fmt::format("the logits at position {} are not finite: a weight is NaN or infinite, or an "
                    "activation overflowed",
                    rows[i].sequence->length() - 1));
  }
  if (logits == nullptr) return;
  const size_t count = size_t{batch_} * vocab_;
  logits->resize(logits->size() + count);
  current_->read(tensors::kLogits, std::as_writable_bytes(std::span(*logits).last(count)));
}

std::vector<float> Decode::logits(std::span<const Row> rows) {
  std::vector<float> result;
  run(rows, 1, [](std::span<const int32_t>) { return true; }, &result);
  return result;
}

}  // namespace headrace::llm
