#include "engine/decoding.h"

#include <algorithm>
#include <ranges>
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
  // A launch that is cancelled may leave a recurrent state halfway.
  const auto can_go_on = [&](size_t i) {
    return collected_ >= rows_[i].steps || step_.segments[i].sequence->can_go_on();
  };
  while (collected_ < end_ &&
         std::ranges::all_of(std::views::iota(size_t{0}, step_.segments.size()), can_go_on))
    run_to_limit();
  for (const Segment& segment : step_.segments) segment.sequence->settle();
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
  const bool may_split = runner_.decode_shapes(batch_).size() > 1;
  splits_ = may_split ? assign_splits(runner_.splits_, runner_.model_.kv_groups(), lengths) : Splits{};
  runner_.use(splits_.shape(batch_), step_.ranks);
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
  std::vector<const Sequence*> sequences(batch_);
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
  program.write_sequences(sequences, sequences, splits_);
  if (runner_.model_.pages().has(kRecurrent)) {
    const auto last = std::ranges::find_if(std::views::reverse(rows_), is_live);
    program.write(tensors::kStateSingles, std::array{static_cast<int32_t>(last.base() - rows_.begin())});
  }
}

void Runner::Decoding::write_steps(uint32_t first, uint32_t count) {
  const Pages& pages = runner_.model_.pages();
  Tables tables;
  for (uint32_t step = first; step < first + count; ++step) {
    const std::vector<uint32_t> positions = positions_in(step);
    std::ranges::copy(positions, std::back_inserter(tables[tensors::kPositions]));
    for (const KvGroup& group : runner_.model_.kv_groups()) {
      append_slots(step, positions, kind_of(group), tables[group.name(tensors::kKvSlots)]);
      if (splits_.of(group).empty()) continue;
      append_spans(splits_, group, positions, tables[group.name(tensors::kSplitSpans)]);
    }
    for (uint32_t i = 0; pages.hidden_kind() && i < batch_; ++i)
      add_previous_slot(pages, step < rows_[i].steps ? step_.segments[i].sequence : nullptr, positions[i],
                        tables);
    if (pages.has(kRecurrent)) append_state_moves(step, positions, tables);
  }
  for (const auto& [name, words] : tables) runner_.latest_->write(name, words);
}

void Runner::Decoding::append_slots(uint32_t step, std::span<const uint32_t> positions, CacheKind kind,
                                    std::vector<int32_t>& slots) const {
  uint32_t padding = 0;
  for (uint32_t i = 0; i < batch_; ++i) {
    slots.push_back(step < rows_[i].steps ? step_.segments[i].sequence->kv_slot(kind, positions[i])
                                          : static_cast<int32_t>(padding++));
  }
  ensure(padding <= runner_.model_.pages().null_slots(), "the padding rows fit the null pages");
}

void Runner::Decoding::append_state_moves(uint32_t step, std::span<const uint32_t> positions,
                                          Tables& tables) const {
  std::vector<int32_t>&reads = tables[tensors::kStateReads], &writes = tables[tensors::kStateWrites];
  for (uint32_t i = 0; i < batch_; ++i) {
    const ops::StateMove move = step < rows_[i].steps
                                    ? step_.segments[i].sequence->move_state(positions[i], positions[i] + 1)
                                    : ops::StateMove{};
    reads.push_back(move.read);
    writes.push_back(move.write);
  }
}

void Runner::Decoding::launch_sampler() {
  const Sampling& sampling = *listener_.sampling;
  StepProgram& program = *runner_.latest_;
  sampling.prepare([&] { return program.wait(); });
  Draws draws(runner_.model_.config().vocab);
  bool draws_any = false;
  for (uint32_t i = 0; i < batch_; ++i) {
    Row& row = rows_[i];
    if (collected_ >= row.steps || step_.segments[i].sampled == 0) {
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
  std::vector<Drawn> drawn = read_drawn(*runner_.latest_, listener_);
  bool has_lost_rows = false;
  for (uint32_t i = 0; i < batch_; ++i) {
    const int32_t input = std::exchange(tokens_[i], drawn[i].token);
    if (step >= rows_[i].steps || rows_[i].is_deferred) continue;
    const Segment& segment = step_.segments[i];
    segment.sequence->append(input);
    if (segment.sampled == 0) continue;
    runner_.latest_->read_logits(i, segment.logits);
    if (listener_.on_token(i, std::move(drawn[i])) && tokens_[i] != ops::kNoToken) continue;
    rows_[i].steps = collected_;
    has_lost_rows = true;
  }
  if (has_lost_rows) end_ = std::min(end_, steps_at_this_size());
  if (!listener_.goes_on()) end_ = std::min(end_, collected_);
  if (listener_.stops_at_once()) {
    end_ = std::min(end_, collected_);
    return false;
  }

  // After kNoToken, even in a row that has ended, the next step would fail on an index outside the embedding
  // table.
  if (std::ranges::count(tokens_, ops::kNoToken) > 0) return false;
  if (launched <= end_) return true;
  return std::ranges::any_of(rows_, [&](const Row& row) { return collected_ < row.steps; }) &&
         is_worth_finishing(runner_.costs_, batch_, launched - std::max(end_, collected_));
}

}  // namespace headrace::llm
