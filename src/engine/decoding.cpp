#include "engine/decoding.h"

#include <algorithm>
#include <utility>

#include "isa/require.h"

namespace headrace::llm {

Runner::Decoding::Decoding(Runner& runner, const Step& step, const Listener& listener)
    : runner_(runner),
      step_(step),
      listener_(listener),
      batch_(step.shape.sequences),
      rows_(batch_),
      tokens_(batch_) {
  ensure(batch_for(step.segments.size()) == batch_, "most rows of a decode step have a segment");
}

void Runner::Decoding::run(uint32_t steps) {
  for (size_t i = 0; i < step_.segments.size(); ++i) {
    const Segment& segment = step_.segments[i];
    rows_[i] = {segment.sequence->length(), std::min(steps, segment.sampled == 0 ? 1 : segment.most_steps)};
    tokens_[i] = segment.tokens.front();
  }
  end_ = steps_at_this_size();
  for (size_t i = 0; i < step_.segments.size(); ++i) {
    rows_[i].steps = std::min(rows_[i].steps, end_);
    step_.segments[i].sequence->reserve(rows_[i].start + rows_[i].steps);
  }
  while (collected_ < end_) run_to_limit();
}

uint32_t Runner::Decoding::steps_at_this_size() const {
  std::vector<Row> rows = rows_;
  std::ranges::nth_element(rows, rows.begin() + batch_ / 2, std::greater(), &Row::steps);
  return rows[batch_ / 2].steps;
}

std::vector<uint32_t> Runner::Decoding::positions_in(uint32_t step) const {
  std::vector<uint32_t> positions;
  positions.reserve(batch_);
  for (const Row& row : rows_) positions.push_back(step < row.steps ? row.start + step - row.repeats : 0);
  return positions;
}

void Runner::Decoding::run_to_limit() {
  std::vector<uint32_t> lengths = positions_in(collected_);
  const uint32_t origin = collected_, limit = multi_step_limit(std::ranges::max(lengths));
  for (uint32_t i = 0; i < batch_; ++i) lengths[i] += origin < rows_[i].steps ? limit : 0;
  sequence_ids_.clear();
  if (runner_.decode_shapes(batch_).size() > 1)
    sequence_ids_ = assign_splits(runner_.splits_, lengths, runner_.model_.pages().page_rows());
  runner_.latest_ = &runner_.programs_.load(
      {.sequences = batch_, .kv_splits = static_cast<uint32_t>(sequence_ids_.size())}, step_.ranks);
  write_rows();

  const auto prepare = [&](uint32_t first, uint32_t most) {
    const uint32_t end = std::min(end_, origin + limit),
                   count = std::min(most, end - std::min(end, origin + first));
    if (count > 0) write_steps(origin + first, count);
    return count;
  };
  runner_.latest_->run(
      {.launch_steps = launch_steps(runner_.costs_, batch_),
       .lockstep =
           std::ranges::any_of(step_.segments, [](const Segment& own) { return own.logits != nullptr; }),
       .prepare = prepare,
       .follow = listener_.sampling ? std::function([&] { launch_sampler(); }) : nullptr,
       .collect = [&](uint32_t /*step*/, uint32_t launched) { return collect(origin + launched); }});
}

void Runner::Decoding::write_rows() {
  const auto is_live = [&](const Row& row) { return collected_ < row.steps; };
  padding_token_ = tokens_[std::ranges::find_if(rows_, is_live) - rows_.begin()];
  std::vector<ops::SampleSettings> settings(batch_, ops::no_draw(padding_token_));
  std::vector<const Sequence*> sequences(batch_), of_splits;
  for (uint32_t i = 0; i < batch_; ++i) {
    if (is_live(rows_[i])) {
      settings[i] = step_.segments[i].settings;
      sequences[i] = step_.segments[i].sequence;
    } else {
      tokens_[i] = padding_token_;
    }
  }
  StepProgram& program = *runner_.latest_;
  program.write(tensors::kTokens, tokens_);
  program.write(tensors::kSettings, std::as_bytes(std::span(settings)));
  program.write_pages(tensors::kPages, sequences);
  program.write_extension(sequences);
  if (sequence_ids_.empty()) return;
  for (const int32_t id : sequence_ids_) of_splits.push_back(sequences[id]);
  program.write(tensors::kSplitSequences, sequence_ids_);
  program.write_pages(tensors::kSplitPages, of_splits);
}

void Runner::Decoding::write_steps(uint32_t first, uint32_t count) {
  const PagePool& pool = runner_.model_.pages();
  std::vector<int32_t> positions, kv_slots, spans;
  for (uint32_t step = first; step < first + count; ++step) {
    const std::vector<uint32_t> own = positions_in(step);
    uint32_t padding = 0;
    for (uint32_t i = 0; i < batch_; ++i) {
      kv_slots.push_back(step < rows_[i].steps ? step_.segments[i].sequence->kv_slot(own[i])
                                               : static_cast<int32_t>(padding++));
    }
    ensure(padding <= pool.null_slots(), "the padding rows fit the null pages");
    positions.insert(positions.end(), own.begin(), own.end());
    append_spans(sequence_ids_, own, pool.page_rows(), spans);
  }
  StepProgram& program = *runner_.latest_;
  program.write(tensors::kPositions, positions);
  program.write(tensors::kKvSlots, kv_slots);
  if (!sequence_ids_.empty()) program.write(tensors::kSplitSpans, spans);
}

void Runner::Decoding::launch_sampler() {
  const Sampling& sampling = *listener_.sampling;
  StepProgram& program = *runner_.latest_;
  sampling.prepare([&] { return program.wait(); });
  Draws draws(runner_.model_.config().vocab);
  bool draws_any = false;
  for (uint32_t i = 0; i < batch_; ++i) {
    Row& row = rows_[i];
    if (collected_ >= row.steps) {
      draws.add(std::nullopt, padding_token_);
      continue;
    }
    row.is_deferred = !draws.add(sampling.draw_at(i, step_.segments[i].sequence->length()), tokens_[i]);
    draws_any |= !row.is_deferred;
    if (!row.is_deferred) continue;
    row.repeats += 1;
    if (row.steps < end_) row.steps += 1;
  }
  if (!draws_any) end_ = std::min(end_, collected_ + 1);
  program.write(tensors::kTokens, sampling.sampler->launch(batch_, draws));
}

bool Runner::Decoding::collect(uint32_t launched) {
  const uint32_t step = collected_++;
  std::vector<Drawn> drawn = runner_.read_drawn(step_, listener_);
  bool has_lost_rows = false;
  for (uint32_t i = 0; i < batch_; ++i) {
    const int32_t input = std::exchange(tokens_[i], drawn[i].token);
    if (step >= rows_[i].steps || rows_[i].is_deferred) continue;
    const Segment& segment = step_.segments[i];
    segment.sequence->append(input);
    if (segment.sampled == 0) continue;
    runner_.read_logits(segment, i);
    if (listener_.on_token(i, std::move(drawn[i])) && tokens_[i] != ops::kNoToken) continue;
    rows_[i].steps = collected_;
    has_lost_rows = true;
  }
  if (has_lost_rows) end_ = std::min(end_, steps_at_this_size());
  if (!listener_.goes_on()) end_ = std::min(end_, collected_);

  // After kNoToken, even in a row that has ended, the next step would fail on an index outside the embedding
  // table.
  if (std::ranges::count(tokens_, ops::kNoToken) > 0) return false;
  if (launched <= end_) return true;
  return std::ranges::any_of(rows_, [&](const Row& row) { return collected_ < row.steps; }) &&
         is_worth_finishing(runner_.costs_, batch_, launched - std::max(end_, collected_));
}

}  // namespace headrace::llm
