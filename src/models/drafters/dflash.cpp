// DFlash. `fc` fuses the outputs of some of the target's layers, and every layer of the drafter caches keys
// and values of that. A sequence's last token and then masks go through those layers once, and draft a whole
// block.
#include "checkpoint/checkpoint.h"
#include "models/drafters/kinds.h"
#include "models/family.h"

namespace headrace::llm {
namespace {

using enum DType;

class DFlash final : public TrainedDrafter {
 public:
  DFlash(const Json& json, const Config& target);

  /// Any copies of the target's embedding and head go unused.
  void settle(Checkpoint& checkpoint) override {
    settle_vocabulary(checkpoint);
    checkpoint.drop(kStoredEmbedding);
    if (!has_head_) checkpoint.drop(kStoredHead);
  }

  std::vector<Weight> weights() const override { return Network(*this).weights.all(); }

  void observe(DraftPass& pass) const override {
    const Network network(*this);
    StepBuilder& step = pass.step;
    const Value context =
        step.rms_norm(network.hidden_norm, product_of_parts(step, network.fc, pass.tapped, kBf16), kBf16);
    for (; step.layer_index < config.layers; ++step.layer_index)
      network.attentions[step.layer_index](step, context);
  }

  Value draft(DraftPass& pass) const override {
    const Network network(*this);
    return pass.block(network.layers, network.final_norm, network.head, has_causal_windows_);
  }

 private:
  struct Network {
    explicit Network(const DFlash& model) : weights(model.config.prefix) {
      const Config& config = model.config;
      fc = model.declare_fusion(weights);
      hidden_norm = weights.norm("hidden_norm", "model.hidden_norm", config.hidden);
      final_norm = weights.norm("final_norm", "model.norm", config.hidden);
      head = model.declare_head(weights);
      for (uint32_t layer = 0; layer < config.layers; ++layer) {
        weights.set_scope(fmt::format("model.layers.{}.", layer));
        attentions.push_back(qwen3_attention(weights, config));
        layers.push_back(llama_layer_of(weights, config, attentions.back(), llama_mlp(weights, config)));
      }
      weights.set_storage(config.storage);
    }

    Weights weights;
    std::vector<Linear> fc;
    Param hidden_norm, final_norm, head;
    std::vector<Attention> attentions;
    std::vector<Block> layers;
  };

  void read_of_speculators(const Json& json, const Config& target);
  void read_of_authors(const Json& json, const Config& target);
  void read_block(const Json& size, const Json& mask);

  bool has_causal_windows_ = true;
};

DFlash::DFlash(const Json& json, const Config& target)
    : TrainedDrafter(json, target, is_of_speculators(json) ? 32000 : target.vocab) {
  is_of_speculators(json) ? read_of_speculators(json, target) : read_of_authors(json, target);
}

void DFlash::read_of_speculators(const Json& json, const Config& target) {
  if (json["sample_from_anchor"].is_truthy()) json["sample_from_anchor"].refuse("that is not supported");
  read_taps(json["aux_hidden_state_layer_ids"], /*are_outputs=*/false, target);
  read_block(json["block_size"], json["mask_token_id"]);
  has_causal_windows_ = !json["sliding_window_non_causal"].boolean_or(false);
}

void DFlash::read_of_authors(const Json& json, const Config& target) {
  const Json own = json["dflash_config"];
  if (!own.is_object()) own.refuse("it must give target_layer_ids and mask_token_id");
  for (const std::string& key : own.keys()) {
    if (key != "target_layer_ids" && key != "mask_token_id" && key != "block_size" && own[key].is_truthy())
      own[key].refuse("that is not supported");
  }
  if (json["is_causal"].is_truthy()) json["is_causal"].refuse("DFlash's attention is not causal");
  read_taps(own["target_layer_ids"], /*are_outputs=*/true, target);
  read_block(json["block_size"].is_given() ? json["block_size"] : own["block_size"], own["mask_token_id"]);
  has_causal_windows_ = !json["is_causal"].is_given();
}

void DFlash::read_block(const Json& size, const Json& mask) {
  most_drafts = std::min(most_drafts, static_cast<uint32_t>(size.integer(2, INT32_MAX)) - 1);
  mask_token = static_cast<int32_t>(mask.integer(0, config.vocab - 1));
}

}  // namespace

std::shared_ptr<DraftModel> read_dflash(const Json& json, const Config& target) {
  return std::make_shared<DFlash>(json, target);
}

}  // namespace headrace::llm
