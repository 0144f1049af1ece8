#include "models/drafters/pass.h"

#include <map>
#include <utility>

#include "ops/gather/op.h"
#include "ops/matvec/op.h"
#include "ops/merge/op.h"
#include "ops/sample/op.h"
#include "ops/splice/op.h"

namespace headrace::llm {
namespace {

using enum DType;

/// A tall state gets a name of its own. It lives longer than the other layers' results, which share memory.
Value tapped_state(StepBuilder& target, const Decoder& decoder, std::span<const Value> hidden, uint32_t tap) {
  Graph& g = target.graph;
  const Value state = g[hidden[tap]].shape.is_tall() ? g.named("tapped", hidden[tap]) : hidden[tap];
  if (tap < target.config.layers) return state;
  return g.named("final_hidden", target.rms_norm(decoder.final_norm, state, kBf16));
}

}  // namespace

Tables draft_tables(const DraftModel& model, const StepShape& shape,
                    std::span<const ops::SampleSettings> settings) {
  const uint32_t each = model.draws_at_once(shape.span - 1);
  Tables tables;
  std::vector<int32_t>& words = tables[tensors::kDraftSettings];
  for (uint32_t row = 0; row < shape.sequences * each; ++row) {
    ops::SampleSettings own = ops::no_draw();
    if (row / each < settings.size())
      own = model.draws_as_target ? settings[row / each] : ops::SampleSettings{};
    std::ranges::copy(std::bit_cast<std::array<int32_t, ops::kSampleSettingsWords>>(own),
                      std::back_inserter(words));
  }
  if (model.mask_token)
    tables[tensors::kDraftMasks].assign(size_t{shape.sequences} * each, *model.mask_token);
  return tables;
}

Value add_drafts(StepBuilder& target, const Decoder& decoder, const Capacity& capacity, Value tokens,
                 Value lengths) {
  DraftPass pass(target, decoder, capacity, target.shape, tokens);
  pass.step.reads_aliases = true;
  for (KvAccess& group : pass.step.kv_groups) group.cache.positions = lengths;
  const Value drafted = pass.model_.draft(pass);
  Graph& g = pass.step.graph;
  const Value bounded = g.named("tokens", ops::clamp(g, drafted, target.config.vocab));
  pass.finish(kDraftPrefix);
  return bounded;
}

void add_observation(StepBuilder& target, const Decoder& decoder, const Capacity& capacity,
                     const StepShape& shape, Value tokens, std::span<const Value> hidden) {
  std::vector<Value> tapped;
  for (const uint32_t tap : target.config.drafter->taps)
    tapped.push_back(tapped_state(target, decoder, hidden, tap));
  DraftPass pass(target, decoder, capacity, shape, tokens);
  pass.tapped = std::move(tapped);
  pass.step.only_appends = true;
  pass.model_.observe(pass);
  pass.finish("observed_");
}

DraftPass::DraftPass(StepBuilder& target, const Decoder& decoder, const Capacity& capacity,
                     const StepShape& shape, Value given)
    : step{target.config.drafter->config, shape},
      tokens(given),
      target_(target),
      decoder_(decoder),
      capacity_(capacity),
      model_(*target.config.drafter),
      first_node_(target.graph.nodes().size()) {
  step.graph = std::move(target.graph);
  step.tensors = std::move(target.tensors);
  step.inputs = std::move(target.inputs);
  step.positions = target.positions;
  step.kv_groups = target.kv_groups;
  step.first_layer = target.config.layers;
  if (target.mixed) step.mixed = {.lengths = target.mixed->lengths, .needs_all_rows = true};
}

void DraftPass::finish(std::string_view prefix) {
  Graph& g = step.graph;
  for (auto number = static_cast<uint32_t>(first_node_); number < g.nodes().size(); ++number) {
    std::string_view name = g[Value{number}].name;
    if (name.starts_with(kDraftPrefix)) name.remove_prefix(kDraftPrefix.size());
    if (g[Value{number}].op) g.named(fmt::format("{}{}", prefix, name), Value{number});
  }
  target_.graph = std::move(g);
  target_.tensors = std::move(step.tensors);
  target_.inputs = std::move(step.inputs);
}

Value DraftPass::embed(Value ids, Param own) {
  const Value table = step.read(own.weight != nullptr ? own : decoder_.embedding);
  return step.graph.named("embedded", ops::gather(step.graph, table, ids));
}

Value DraftPass::logits_of(Value x, Param own) {
  return ops::matvec(step.graph, x, read_head(step, own.weight != nullptr ? own : decoder_.head), kF32);
}

Value DraftPass::hidden_cache() {
  return step.input(tensors::kHidden, hidden_layout(target_.config, capacity_));
}

Value DraftPass::previous_slots() { return step.inputs.at(tensors::kPreviousSlots); }

Value DraftPass::last_hidden() {
  return step.graph.named("last_hidden", ops::gather(step.graph, hidden_cache(), previous_slots()));
}

Value DraftPass::keep_hidden(Value hidden) {
  Graph& g = step.graph;
  const StepShape& shape = step.shape;
  Value previous = last_hidden();
  if (shape.is_mixed()) {
    previous = ops::shift(g, previous, hidden, previous_slots(), g[hidden_cache()].shape.rows - 1);
  } else if (shape.is_round()) {
    previous = after(previous, ops::slice(g, hidden, shape.sequences, 0, shape.span - 1));
  }
  const Value slots = step.kv_groups.front().cache.slots;
  ops::scatter(g, hidden, hidden_cache(), slots);
  g.assume(Disjoint{g.table(slots), g.table(previous_slots())});
  return g.named("previous_hidden", previous);
}

Value DraftPass::after(Value earlier, Value later) {
  return ops::splice(step.graph, earlier, later, step.shape.sequences);
}

/// It has the round's own KV splits, which go round all of that one's rows. So a chain's one query is in each
/// row of its sequence, or in each run of rows that are together. A block's rows cannot share splits.
Value DraftPass::attend(const KvAccess& kv, const std::array<Value, 3>& qkv,
                        const ops::AttentionOptions& options, const ops::BlockView& view) {
  Graph& g = step.graph;
  const auto [q, k, v] = qkv;
  const uint32_t rows = target_.shape.rows(), together = target_.shape.together;
  if (!kv.splits || options.window != 0 || (together > 1 && options.span > 1))
    return g.named("attended", ops::block_attention(g, q, k, v, kv.cache, options, view));
  const uint32_t runs = rows / together;
  const ops::Turns turns{runs, together > 1 ? g[kv.splits->owners].shape.rows / runs : 1};
  const Value parts = g.named("attended_parts", ops::block_attention_part(g, q, k, v, kv.cache, *kv.splits,
                                                                          options, view.least, turns));
  const Value merged = g.named("merged", ops::merge(g, parts, kv.splits->owners, rows, options.head));
  return rows == step.shape.rows() ? merged
                                   : g.named("attended", ops::slice(g, merged, step.shape.sequences, 0, 1));
}

/// Logits that are not finite draft a token all the same, which the target is free to reject.
Value DraftPass::draw(Value logits, Value positions, uint32_t number) {
  Graph& g = step.graph;
  const Shape shape = g[g.named("logits", logits)].shape;
  g.output(fmt::format("{}{}", tensors::kDraftLogits, number), logits);
  const Value settings = step.input(tensors::kDraftSettings,
                                    {.dtype = kI32, .rows = shape.rows, .cols = ops::kSampleSettingsWords});
  const Value drawn =
      g.named("drawn", ops::clamp(g, ops::sample(g, logits, settings, positions), shape.cols));
  if (model_.head_tokens.empty()) return drawn;
  const Value tokens_of_rows = step.input(tensors::kHeadTokens, {.dtype = kI32, .rows = shape.cols});
  return g.named("token", ops::clamp(g, ops::gather(g, tokens_of_rows, drawn), target_.config.vocab));
}

Value DraftPass::chain(const std::function<Value(Value tokens)>& next) {
  Graph& g = step.graph;
  step.shape = {.sequences = target_.shape.sequences};
  uint32_t number = 0;
  std::map<uint32_t, std::array<Value, 2>> earlier;  // each layer's keys and values of this chain
  step.attend = [&](const KvAccess& kv, const std::array<Value, 3>& qkv, ops::AttentionOptions options) {
    auto& [keys, values] = earlier[step.layer_index];
    keys = number == 0 ? qkv[1] : g.named("keys", after(keys, qkv[1]));
    values = number == 0 ? qkv[2] : g.named("values", after(values, qkv[2]));
    // A drafter that keeps hidden states was trained with a window that stays where the chain began. It has
    // nothing for position 0, before which there is no hidden state.
    if (options.window != 0 && !model_.keeps_hidden) options.window -= number;
    const ops::BlockView view{.least = model_.keeps_hidden ? 1U : 0U};
    return attend(kv, {qkv[0], keys, values}, options, view);
  };
  Value all = tokens;
  for (Value last = tokens; number < drafts(); ++number) {
    step.positions = g.named("positions", ops::slice(g, target_.positions, step.shape.sequences, number, 1));
    last = draw(next(last), step.positions, number);
    all = g.named("chain", after(all, last));
  }
  step.attend = nullptr;
  return all;
}

Value DraftPass::block(std::span<const Block> layers, Param norm, Param head, bool is_causal) {
  Graph& g = step.graph;
  const uint32_t sequences = step.shape.sequences;
  step.attend = [this, is_causal, span = step.shape.span](const KvAccess& kv, const std::array<Value, 3>& qkv,
                                                          ops::AttentionOptions options) {
    // Its window counts the cached positions alone.
    const ops::BlockView view{.is_causal = is_causal && options.window != 0};
    if (options.window != 0) options.window += 1;
    options.span = span;
    return attend(kv, qkv, options, view);
  };
  const Value masks = step.input(tensors::kDraftMasks, {.dtype = kI32, .rows = sequences * drafts()});
  const Value hidden = through(layers, step, g.named("block", after(embed(tokens), embed(masks))));
  // The head takes in a norm that comes right before it. By itself, that would need the whole block in the
  // arena, which costs every layer of the round slots.
  const Value of_masks = g.named("of_masks", ops::slice(g, hidden, sequences, 1, drafts()));
  const Value logits = logits_of(step.rms_norm(norm, of_masks, kBf16), head);
  return after(tokens, draw(logits, ops::slice(g, step.positions, sequences, 0, drafts()), 0));
}

}  // namespace headrace::llm
