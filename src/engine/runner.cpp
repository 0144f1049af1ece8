#include "engine/runner.h"

#include <algorithm>
#include <ranges>

#include "engine/decoding.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

/// A server waits for no larger mixed step before it listens.
constexpr uint32_t kMostAwaitedRows = 512;

/// Adapters make a step's activations three times as large, and its program eight times.
constexpr uint32_t kMostAdaptedRows = 2048;

}  // namespace

std::string not_finite_at(uint32_t position) {
  return fmt::format(
      "the logits at position {} are not finite: a weight is NaN or infinite, or an activation overflowed",
      position);
}

Runner::Runner(Model& model, const RunnerOptions& options)
    : model_(model),
      costs_(options.costs.value_or(
          step_costs(model.config(), model.costs(), model.device().machine(), model.is_on_gpu()))),
      splits_(options.splits.value_or(split_rule(model.config(), model.device().machine()))),
      programs_(model, options.pool) {
  if (options.pool != nullptr) costs_.most_rows = std::min(costs_.most_rows, kMostAdaptedRows);
}

/// The plain program, and the one with KV splits if the context is long enough for it ever to be used.
std::vector<StepShape> Runner::decode_shapes(uint32_t batch) const {
  // Splits gain the most when one sequence fills the context and the others are empty.
  std::vector<uint32_t> uneven(batch);
  uneven[0] = model_.capacity().context - 1 + multi_step_limit(model_.capacity().context - 1);
  if (assign_splits(splits_, uneven, model_.pages().page_rows()).empty()) return {{.sequences = batch}};
  return {{.sequences = batch}, {.sequences = batch, .kv_splits = splits_.splits}};
}

/// For up to this many sequences, whose prompts take this many rows.
std::vector<StepShape> Runner::shapes_for(uint32_t sequences, uint64_t rows) const {
  std::vector<StepShape> shapes;
  for (uint32_t batch = batch_for(sequences); batch > 0; batch /= 2)
    std::ranges::copy(decode_shapes(batch), std::back_inserter(shapes));
  for (const uint32_t bucket : kMixedRows) {
    if (bucket > costs_.most_rows && bucket != kMixedRows.front()) break;
    shapes.push_back(mixed_shape(bucket));
    if (mixed_shape(bucket, sequences) != shapes.back()) shapes.push_back(mixed_shape(bucket, sequences));
    if (bucket >= rows) break;
  }
  return shapes;
}

void Runner::load_decode(uint32_t sequences, uint32_t ranks) {
  require_batch(sequences);
  const std::vector<StepShape> shapes = decode_shapes(batch_for(sequences));
  for (const StepShape& shape : shapes) programs_.start(shape, ranks);
  for (const StepShape& shape : shapes) programs_.load(shape, ranks);
}

void Runner::load_all(uint32_t sequences, uint32_t most_rank) {
  std::vector<std::pair<StepShape, uint32_t>> needed, optional;
  const uint64_t rows = uint64_t{sequences} * model_.capacity().context + (sequences - 1) * kPanelRows;
  for (const StepShape& shape : shapes_for(sequences, rows)) {
    const uint32_t most_ranks = std::min(std::min(shape.rows(), sequences) * most_rank, kMaxRanks);
    for (uint32_t ranks = 0; ranks <= most_ranks; ranks += kPageRanks)
      (shape.mixed_rows > kMostAwaitedRows ? optional : needed).emplace_back(shape, ranks);
  }
  for (const auto& [shape, ranks] : needed) programs_.start(shape, ranks);
  for (const auto& [shape, ranks] : optional) programs_.start(shape, ranks, Programs::Urgency::kOptional);
  for (const auto& [shape, ranks] : needed) {
    if (shape.mixed_rows <= costs_.most_rows) try_load(shape, ranks);
  }
}

std::vector<uint32_t> Runner::logit_sizes(uint32_t sequences) const {
  std::vector<uint32_t> sizes;
  std::ranges::transform(shapes_for(sequences, UINT64_MAX), std::back_inserter(sizes), &StepShape::sequences);
  return sizes;
}

void Runner::expect(uint32_t prompts, uint64_t rows) {
  // The largest are needed first, and take longest.
  std::vector<StepShape> shapes = shapes_for(prompts, rows);
  std::ranges::stable_sort(shapes, std::greater(), &StepShape::rows);
  for (const StepShape& shape : shapes) programs_.start(shape, 0);
}

/// If the device has no room for a mixed step that has a smaller one to stand in for it, this returns false,
/// and from then on smaller ones are used.
bool Runner::try_load(const StepShape& shape, uint32_t ranks) {
  try {
    programs_.load(shape, ranks);
    return true;
  } catch (const InputError&) {
    if (shape.mixed_rows <= kMixedRows.front()) throw;
    costs_.most_rows = shape.mixed_rows / 2;
    return false;
  }
}

bool Runner::has_room_for_padding(const Step& step) const {
  const PagePool& pool = model_.pages();
  size_t missing = 0, padding = step.shape.rows();
  for (const Segment& segment : step.segments) {
    missing += segment.sequence->missing_pages(segment.sequence->length() + segment.tokens.size());
    padding -= segment.tokens.size();
  }
  return padding <=
         pool.null_slots() + (pool.free_pages() - std::min(missing, pool.free_pages())) * pool.page_rows();
}

Step Runner::plan(std::span<const Segment> wanted, uint32_t budget, uint32_t ranks) {
  const uint32_t singles = Placement(wanted).singles;
  ensure(!wanted.empty() && singles <= kMaxBatch, "a step has segments, and its singles fit");
  if (singles < wanted.size()) {
    const uint32_t least = *std::ranges::upper_bound(kMixedRows, singles);
    StepCosts within = costs_;
    within.most_rows = std::max(std::min(costs_.most_rows, budget), least);
    const uint32_t best = first_bucket(within, Placement(cut_to_fit(wanted, within.most_rows)).rows);
    for (const uint32_t rows : std::views::reverse(kMixedRows)) {
      if (rows < least || rows > std::max(best, least) ||
          rows > std::max(costs_.most_rows, kMixedRows.front()))
        continue;
      Step step{.ranks = ranks, .segments = cut_to_fit(wanted, rows)};
      const Placement placement(step.segments);
      step.shape = mixed_shape(rows, std::max(placement.singles, placement.sampled));
      if (has_room_for_padding(step) && !programs_.is_pending(step.shape, ranks) &&
          try_load(step.shape, ranks))
        return step;
    }
  }
  load_decode(singles, ranks);
  return {{.sequences = batch_for(singles)}, ranks, {wanted.begin(), wanted.begin() + singles}};
}

void Runner::run(const Step& step, uint32_t steps, const Listener& listener) {
  if (step.shape.is_mixed()) return run_mixed(step, listener);
  Decoding(*this, step, listener).run(steps);
}

void Runner::run_mixed(const Step& step, const Listener& listener) {
  for (const Segment& segment : step.segments)
    segment.sequence->reserve(segment.sequence->length() + segment.tokens.size());
  const MixedTables mixed(step.shape, step.segments, model_.pages());
  StepProgram& program = *(latest_ = &programs_.load(step.shape, step.ranks));
  for (const auto& [name, words] : mixed.tables) program.write(name, words);
  program.write(tensors::kSettings, std::as_bytes(std::span(mixed.settings)));
  program.write_pages(tensors::kPages, mixed.of_singles);
  program.write_pages(tensors::kTilePages, mixed.of_tiles);
  program.write_extension(mixed.of_rows);
  std::vector<size_t> deferred;
  StepProgram::Run run{.prepare = [](uint32_t first, uint32_t) { return first == 0 ? 1U : 0U; },
                       .collect = [](uint32_t, uint32_t) { return true; }};
  if (listener.sampling) run.follow = [&] { deferred = launch_sampler(step, *listener.sampling); };
  program.run(run);

  std::vector<Drawn> drawn = read_drawn(step, listener);
  for (uint32_t i = 0, first_row = 0; i < step.segments.size(); first_row += step.segments[i++].sampled) {
    const Segment& segment = step.segments[i];
    const size_t left_out = std::ranges::binary_search(deferred, i) ? 1 : 0;
    segment.sequence->append(segment.tokens.first(segment.tokens.size() - left_out));
    for (uint32_t row = first_row; row + left_out < first_row + segment.sampled; ++row) {
      read_logits(segment, row);
      if (!listener.on_token(i, std::move(drawn[row]))) break;
    }
  }
}

/// Queues the draws of a mixed step, and returns the segments whose last row has none.
std::vector<size_t> Runner::launch_sampler(const Step& step, const Sampling& sampling) {
  sampling.prepare([&] { return latest_->wait(); });
  Draws draws(model_.config().vocab);
  std::vector<size_t> deferred;
  for (size_t i = 0; i < step.segments.size(); ++i) {
    const Segment& segment = step.segments[i];
    const auto end = static_cast<uint32_t>(segment.sequence->length() + segment.tokens.size());
    for (uint32_t position = end - segment.sampled; position < end; ++position) {
      if (draws.add(sampling.draw_at(i, position), 0)) continue;
      ensure(position + 1 == end, "only the last row of a segment has no draw");
      deferred.push_back(i);
    }
  }
  sampling.sampler->launch(step.shape.sequences, draws);
  return deferred;
}

/// The results of the step that is being collected, by row of its logits.
std::vector<Drawn> Runner::read_drawn(const Step& step, const Listener& listener) {
  if (listener.sampling) return listener.sampling->sampler->collect();
  std::vector<int32_t> tokens(step.shape.sequences);
  latest_->read(tensors::kSampled, 0, std::as_writable_bytes(std::span(tokens)));
  std::vector<Drawn> drawn(tokens.size());
  std::ranges::transform(tokens, drawn.begin(), [](int32_t token) { return Drawn{token}; });
  return drawn;
}

void Runner::read_logits(const Segment& segment, uint32_t row) {
  if (segment.logits == nullptr) return;
  const size_t vocab = model_.config().vocab;
  segment.logits->resize(segment.logits->size() + vocab);
  latest_->read(tensors::kLogits, row, std::as_writable_bytes(std::span(*segment.logits).last(vocab)));
}

std::vector<StepShape> Runner::run_all(std::vector<Segment> segments) {
  std::vector<StepShape> shapes;
  while (!segments.empty()) {
    const Step step = plan(segments);
    run(step, 1, {.on_token = [&](size_t i, const Drawn& drawn) {
          if (drawn.token == ops::kNoToken)
            throw DeviceError(not_finite_at(segments[i].sequence->length() - 1));
          return true;
        }});
    shapes.push_back(step.shape);
    for (size_t i = 0; i < step.segments.size(); ++i) {
      segments[i].tokens = segments[i].tokens.subspan(step.segments[i].tokens.size());
      segments[i].sampled -= step.segments[i].sampled;
    }
    std::erase_if(segments, [](const Segment& segment) { return segment.tokens.empty(); });
  }
  return shapes;
}

void Runner::prefill(Sequence& sequence, std::span<const int32_t> tokens) {
  if (!tokens.empty()) run_all({{.sequence = &sequence, .tokens = tokens, .sampled = 0}});
}

std::vector<float> Runner::logits(std::vector<Segment> segments) {
  std::vector<float> result;
  for (Segment& segment : segments) segment.logits = &result;
  run_all(std::move(segments));
  return result;
}

}  // namespace headrace::llm
