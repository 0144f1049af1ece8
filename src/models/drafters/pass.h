// A drafter's part of the target's graph.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "models/decoder.h"
#include "models/drafters/draft_model.h"
#include "models/step.h"
#include "ops/sample/rule.h"

namespace headrace::llm {

/// The names of the tensors that a drafter adds, besides its weights and its planes of the KV cache.
namespace tensors {
constexpr const char* kHidden = "hidden_cache";  // hidden_layout()
/// i32, with a row for each of a mixed step's rows, or else for each sequence: the row of that tensor for the
/// position before. It is the last row if there is no such position, or if the same step has it.
constexpr const char* kPreviousSlots = "previous_slots";
constexpr const char* kHeadTokens = "draft_head_tokens";  // DraftModel::head_tokens
constexpr const char* kDraftSettings = "draft_settings";  // this and the next are from draft_tables()
constexpr const char* kDraftMasks = "draft_masks";
constexpr const char* kDraftLogits = "draft_logits_";  // and then the number of the draw, from 0
}  // namespace tensors

/// The tables of a round that stay the same while its sequences do, whose settings these are.
Tables draft_tables(const DraftModel& model, const StepShape& shape,
                    std::span<const ops::SampleSettings> settings);

/// Adds DraftModel::draft() to a round. `tokens` and `lengths` are tables with a row for each sequence.
Value add_drafts(StepBuilder& target, const Decoder& decoder, const Capacity& capacity, Value tokens,
                 Value lengths);

/// Adds DraftModel::observe() to a step of this shape. `hidden` has the input of each layer, and the last
/// one's result.
void add_observation(StepBuilder& target, const Decoder& decoder, const Capacity& capacity,
                     const StepShape& shape, Value tokens, std::span<const Value> hidden);

/// What a DraftModel builds on. It has the target's graph until finish().
class DraftPass {
 public:
  /// The builder for the drafter's own blocks.
  StepBuilder step;
  /// Of each row while it observes, and the last of each sequence while it drafts.
  Value tokens;

  /// These use the target's matrix if `own` is null.
  Value embed(Value ids, Param own = {});
  Value logits_of(Value x, Param own = {});

  // While it observes. Its layers then only append, unless it clears StepBuilder::only_appends.

  /// The states that DraftModel::taps asks for.
  std::vector<Value> tapped;
  /// Puts each row of `hidden` in the cache, and returns that of the position before for each.
  Value keep_hidden(Value hidden);

  // While it drafts.

  uint32_t drafts() const { return target_.shape.span - 1; }
  /// What keep_hidden() has kept of each sequence's last cached position.
  Value last_hidden();
  /// Drafts one token after another. `next` gives the logits for a row of each sequence, whose attention sees
  /// the cache and the rows before. Returns what DraftModel::draft() does.
  Value chain(const std::function<Value(Value tokens)>& next);
  /// Drafts all at once. Each sequence's token and then its masks, embedded, go through the layers, and the
  /// masks' rows go on through the norm and the head. Attention sees the cache and the whole block, except
  /// that with `is_causal`, layers with a window see only the rows before. Returns as chain() does.
  Value block(std::span<const Block> layers, Param norm, Param head, bool is_causal);

 private:
  friend Value add_drafts(StepBuilder&, const Decoder&, const Capacity&, Value, Value);
  friend void add_observation(StepBuilder&, const Decoder&, const Capacity&, const StepShape&, Value,
                              std::span<const Value>);

  DraftPass(StepBuilder& target, const Decoder& decoder, const Capacity& capacity, const StepShape& shape,
            Value given);
  /// Gives the graph back, with a prefix on the names of the new nodes.
  void finish(std::string_view prefix);

  Value hidden_cache();
  Value previous_slots();
  Value attend(const KvAccess& kv, const std::array<Value, 3>& qkv, const ops::AttentionOptions& options,
               const ops::BlockView& view);
  Value draw(Value logits, Value positions, uint32_t number);
  Value after(Value earlier, Value later);

  StepBuilder& target_;
  const Decoder& decoder_;
  const Capacity& capacity_;
  const DraftModel& model_;
  size_t first_node_;
};

}  // namespace headrace::llm
