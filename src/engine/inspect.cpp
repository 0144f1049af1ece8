#include "engine/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <deque>

#include "compiler/compile.h"
#include "engine/round_tables.h"
#include "engine/runner.h"
#include "isa/require.h"
#include "models/drafters/draft_model.h"
#include "models/encodings.h"
#include "models/step.h"
#include "runtime/open.h"

namespace headrace::llm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint32_t kCompiledContext = 4096;
static_assert(kBenchSteps <= kPastWindow, "a run of decode steps has pages");

/// Warming up ends after this long or after kBenchSteps, whichever is sooner.
constexpr std::chrono::milliseconds kWarmUp{500};

/// The mean bytes of weights that a step reads if each expert is read with this probability.
uint64_t weight_bytes(const Config& config, double expert_share = 1) {
  double bytes = 0;
  for (const Weight& weight : weights_of(config)) {
    for (const WeightTensor& tensor : weight.tensors())
      bytes += static_cast<double>(tensor.bytes()) * (weight.experts != 0 ? expert_share : 1);
  }
  return std::llround(bytes);
}

/// The mean bytes that kBenchSteps steps read, if the sequences start at these lengths.
uint64_t bytes_per_step(const Config& config, std::span<const uint32_t> firsts) {
  const auto batch = static_cast<uint32_t>(firsts.size());
  uint64_t kv_bytes = 0;
  for (const KvGroup& group : kv_groups(config)) {
    const uint32_t most = group.window > 0 ? group.window - 1 : UINT32_MAX;
    for (const uint32_t first : firsts) {
      for (uint32_t position = first; position < first + kBenchSteps; ++position)
        kv_bytes += std::min(position, most) * group.layers.size() * kv_row_bytes(config, group);
    }
  }
  const uint64_t state_bytes = 2 * state_layout(config, {.states = batch}).bytes();  // read and written
  // The chance that one row leaves out an expert, if rows choose at random.
  const double unchosen = 1 - static_cast<double>(config.experts.top) / std::max(config.experts.count, 1U);
  // A table that serves only as the embedding is read one row for each sequence.
  const uint64_t unread_rows = config.tied ? 0 : config.vocab - std::min(batch, config.vocab);
  return weight_bytes(config, 1 - std::pow(unchosen, batch)) -
         unread_rows * config.hidden * bytes_of(DType::kBf16) + kv_bytes / kBenchSteps + state_bytes;
}

double predicted_ms(const Model& model, std::span<const uint32_t> live, const StepShape& timed) {
  std::vector<uint32_t> contexts(live.begin(), live.end());
  contexts.resize(batch_for(live.size()));
  const Config& config = model.config();
  const Machine machine = model.device().machine();
  const SplitRule rule = split_rule(config, machine);
  if (timed.is_round()) contexts.assign(timed.rows(), std::ranges::max(live));
  const Splits splits = timed.is_round()
                            ? round_splits(rule, model.kv_groups(), timed.sequences, timed.span, contexts[0])
                            : assign_splits(rule, model.kv_groups(), contexts);
  const StepShape shape = splits.shape(timed.sequences, timed.span);
  return 1e-6 * predict(step_graph(config, model.capacity(), shape), machine, {.costs = model.costs()},
                        longest_split(splits, contexts));
}

/// The drafts of each sequence in a round that is timed, or 0 for decode steps.
uint32_t timed_drafts(const LLMOptions& options) {
  constexpr uint32_t kUsualDrafts = 7;
  if (options.draft_tokens != 0) return options.draft_tokens;
  return options.draft == "auto" || options.draft == "none" ? 0 : kUsualDrafts;
}

struct Timed {
  StepShape shape;
  uint32_t steps = 0;
};

/// Runs about kBenchSteps rounds, within as many positions. A round's time does not depend on what it
/// accepts, so each run starts from the same tokens, and the host's drafts are those again, of which none is
/// kept.
Timed run_rounds(Runner& runner, std::vector<Segment> segments, uint32_t span,
                 const Runner::Listener& listener) {
  const bool has_draft_model = runner.model().config().drafter != nullptr;
  std::vector<std::vector<int32_t>> chains;
  std::vector<uint32_t> firsts;
  chains.reserve(segments.size());
  for (Segment& segment : segments) {
    segment.tokens = chains.emplace_back(has_draft_model ? 1 : span, segment.tokens.front());
    segment.sampled = span;
    firsts.push_back(segment.sequence->length());
  }
  Timed timed;
  const auto goes_on = [&] { return timed.steps < kBenchSteps && listener.goes_on(); };
  const Runner::Listener counting{
      .on_token = [&](size_t i,
                      const Drawn& drawn) { return listener.on_token(i, drawn) && has_draft_model; },
      .goes_on = goes_on,
      .on_drafts = [&](size_t i, auto) { timed.steps += i == 0 ? 1 : 0; }};
  while (timed.steps == 0 || goes_on()) {
    for (size_t i = 0; i < segments.size() && has_draft_model; ++i) segments[i].sequence->pretend(firsts[i]);
    const std::optional<Step> round = runner.plan_round(segments, span);
    require(round.has_value(), "the device has no room for a round of {} sequences with {} drafts each",
            segments.size(), span - 1);
    runner.run(*round, kBenchSteps, counting);
    timed.shape = round->shape;
  }
  return timed;
}

ModelBench describe(const Model& model, const OpenedDevice& opened, std::string trace) {
  return {.allocated_bytes = model.device().allocated_bytes(),
          .weight_bytes = weight_bytes(model.config()),
          .kv_bytes = cache_bytes(model.config(), model.capacity()),
          .encodings = encodings_in_use(model.config()),
          .info = model.info(opened.passed_over),
          .trace = std::move(trace)};
}

}  // namespace

Graph example_graph(const Config& config, uint32_t batch, uint32_t tokens, uint32_t drafts) {
  require(tokens == 0 || std::ranges::count(kMixedRows, tokens) != 0,
          "a chunk of a prompt has {} tokens, not {}", fmt::join(kMixedRows, " or "), tokens);
  require(tokens == 0 || drafts == 0, "a chunk of a prompt has no drafts");
  require(drafts <= kMostDrafts, "a round has up to {} drafts, not {}", kMostDrafts, drafts);
  const StepShape shape =
      tokens == 0 ? StepShape{.sequences = batch, .span = drafts + 1} : mixed_shape(tokens, batch);
  require_batch(batch);
  const uint32_t context = std::max(std::min(config.max_positions, kCompiledContext), tokens);
  return step_graph(config, capacity_for(config, context, {.sequences = batch}), shape);
}

PrefillBench bench_prefill(const std::filesystem::path& folder, const LLMOptions& options, uint32_t tokens,
                           const std::function<void()>& when_ready) {
  require(tokens >= 1 && tokens <= INT32_MAX, "there are {} tokens, but must be from 1 to {}", tokens,
          INT32_MAX);
  const OpenedDevice opened = open_device(options.device, options.threads, options.tensor_parallel);
  // A second sequence's pages are room for the padding rows, as a model that goes on to decode has.
  Model model(*opened.device, folder, options, {.sequences = 2, .length = tokens});
  std::vector<int32_t> prompt(tokens);
  for (uint32_t i = 0; i < tokens; ++i) prompt[i] = static_cast<int32_t>(mix(i) % model.config().vocab);

  Runner runner(model);
  std::vector<StepShape> shapes;
  const auto time = [&] {
    Sequence sequence(model.pages());
    const Clock::time_point start = Clock::now();
    shapes = runner.run_all({{&sequence, prompt}});
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  };
  time();
  if (when_ready) when_ready();
  std::vector<double> times;
  for (const Clock::time_point end = Clock::now() + kWarmUp; times.size() < 3 || Clock::now() < end;)
    times.push_back(time());
  std::ranges::sort(times);
  PrefillBench bench{describe(model, opened, runner.trace(shapes.front())), times[times.size() / 2]};
  for (const StepShape& shape : shapes) bench.chunks.push_back(shape.rows());
  return bench;
}

DecodeBench bench_decode(const std::filesystem::path& folder, const LLMOptions& options,
                         std::span<const uint32_t> contexts, const std::function<void()>& when_ready) {
  const auto batch = static_cast<uint32_t>(contexts.size());
  require_batch(batch);
  std::vector<uint32_t> firsts;
  for (const uint32_t context : contexts) {
    require(context <= INT32_MAX, "context is {}, but the limit is {}", context, INT32_MAX);
    firsts.push_back(context - std::min(context, kBenchSteps / 2));
  }
  const OpenedDevice opened = open_device(options.device, options.threads, options.tensor_parallel);
  Device& device = *opened.device;
  uint32_t drafts = timed_drafts(options);
  require(drafts == 0 || batch_for(batch) * (drafts + 1) <= kMostRoundRows,
          "a round has at most {} rows, which is too few for {} sequences with {} drafts each",
          kMostRoundRows, batch, drafts);
  Model model(
      device, folder, options,
      {.sequences = batch, .length = std::ranges::max(firsts) + kBenchSteps + drafts, .has_prompts = false});
  const Config& config = model.config();
  if (config.drafter) drafts = std::min(drafts, config.drafter->most_drafts);
  Runner runner(model);

  // Random keys and values stand in for a prompt.
  for (const KvGroup& group : model.kv_groups())
    model.buffers().at(group.name(tensors::kCache))->fill_random(0, 0, 1);
  std::deque<Sequence> sequences;
  std::vector<int32_t> tokens(batch);
  std::vector<Segment> segments;
  for (uint32_t i = 0; i < batch; ++i) {
    Sequence& sequence = sequences.emplace_back(model.pages());
    sequence.pretend(firsts[i]);
    tokens[i] = static_cast<int32_t>(mix(i) % config.vocab);
    segments.push_back({.sequence = &sequence,
                        .tokens = {&tokens[i], 1},
                        .settings = sample_settings_of(*model.resolve({.seed = i}))});
  }
  const Step step = drafts == 0 ? runner.plan(segments) : Step{};
  const auto run = [&](const Runner::Listener& listener) {
    if (drafts != 0) return run_rounds(runner, segments, drafts + 1, listener);
    runner.run(step, kBenchSteps, listener);
    return Timed{step.shape, kBenchSteps};
  };
  const auto require_finite = [&](size_t segment, const Drawn& drawn) {
    if (drawn.token == ops::kNoToken) throw DeviceError(not_finite_at(sequences[segment].length() - 1));
    return true;
  };

  const auto run_until = [&](Clock::time_point end) {
    run({require_finite, [&] { return Clock::now() < end; }});
    for (uint32_t i = 0; i < batch; ++i) sequences[i].pretend(firsts[i]);
  };
  if (when_ready) {
    run_until(Clock::now());
    when_ready();
  }
  run_until(Clock::now() + kWarmUp);

  const Clock::time_point start = Clock::now();
  const auto [shape, steps] = run({require_finite});
  const std::chrono::duration<double, std::milli> elapsed = Clock::now() - start;

  return {describe(model, opened, runner.trace()), elapsed.count() / steps,
          predicted_ms(model, contexts, shape), bytes_per_step(config, firsts),
          device.measure_read_ceiling() * 1e-9};
}

}  // namespace headrace::llm
