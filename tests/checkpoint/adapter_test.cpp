#include "checkpoint/adapter.h"

#include "models/step.h"
#include "support/adapters.h"

namespace headrace::llm {
namespace {

const std::string kQuery = "base_model.model.model.layers.0.self_attn.q_proj";

ModuleSettings settings_of(const std::string& keys,
                           const std::string& module = "model.layers.1.self_attn.q_proj") {
  return parse_adapter_config(R"({"peft_type": "LORA", )" + keys + "}", "a.json")(module);
}

TEST(AdapterConfig, ScalesByTheRankOrByItsRoot) {
  EXPECT_EQ(settings_of(R"("r": 16, "lora_alpha": 32)").scale, 2);
  EXPECT_EQ(settings_of(R"("r": 16, "lora_alpha": 32, "use_rslora": true)").scale, 8);
}

TEST(AdapterConfig, LooksUpRankAndAlphaApart) {
  const std::string keys = R"("r": 8, "lora_alpha": 16, "rank_pattern": {"q_proj": 4},
                              "alpha_pattern": {"layers\\.1\\..*_proj": 64})";
  EXPECT_EQ(settings_of(keys).rank, 4);
  EXPECT_EQ(settings_of(keys).scale, 16);
  EXPECT_EQ(settings_of(keys, "model.layers.1.mlp.up_proj").scale, 8);
  EXPECT_EQ(settings_of(keys, "model.layers.11.self_attn.q_proj").scale, 4);
}

TEST(AdapterConfig, TakesTheFirstPatternThatMatchesFromADotToTheEnd) {
  EXPECT_EQ(settings_of(R"("rank_pattern": {"self_attn.q_proj": 2, "q_proj": 4})").rank, 2);
  EXPECT_EQ(settings_of(R"("rank_pattern": {"q_proj": 4, "self_attn.q_proj": 2})").rank, 4);
  EXPECT_EQ(settings_of(R"("rank_pattern": {"_proj": 2, "self_attn": 3, "^q_proj": 4})").rank, 8);
  EXPECT_EQ(settings_of(R"("rank_pattern": {"^model.layers.1.self_attn.q_proj": 5})").rank, 5);
  EXPECT_EQ(settings_of(R"("rank_pattern": {"((.*)*)*!": 5})").rank, 8);  // without backtracking
}

TEST(AdapterConfig, RefusesAllButPlainLoraByName) {
  for (const std::string keys :
       {R"("use_dora": true)", R"("modules_to_save": ["lm_head"])", R"("use_a_later_variant": true)",
        R"("init_lora_weights": "lora_ga")", R"("lora_bias": true)", R"("init_lora_weights": "pissa")",
        R"("r": 0)", R"("r": 513)", R"("peft_type": "IA3")", R"("rank_pattern": {"(": 4})",
        R"("alpha_pattern": [1])", R"("alpha_pattern": {"proj\\Z": 1})", R"("kasa_config": {"beta": 1})",
        R"("alora_invocation_tokens": [1])"}) {
    EXPECT_THAT([&] { settings_of(keys); }, is_refused("a.json: " + keys.substr(1, keys.find('"', 1) - 1)));
  }
}

TEST(AdapterConfig, TakesWhatIsPlainLoraAtInference) {
  for (const std::string keys :
       {R"("init_lora_weights": "mica")", R"("init_lora_weights": "Gaussian")",
        R"("velora_config": {"num_groups": 4})", R"("monteclora_config": {"num_samples": 2})",
        R"("loftq_config": {"loftq_bits": 4})", R"("bias": "all")"}) {
    EXPECT_EQ(settings_of(R"("r": 8.0, "lora_alpha": 24, )" + keys).scale, 3) << keys;
  }
}

TEST(AdapterFile, MayHaveTheNamesOfAWrappedOrBaseModel) {
  const std::vector<Weight> weights = weights_of(parse_config(config_of("llama2"), "llama2"));
  TestAdapter adapter("llama2", 4, {"q_proj"});
  const Adapter::Factors expected = load_adapter(adapter.path(), weights)->factors.at("q_weight").at(0);
  const TestTensors bare = adapter.tensors;
  for (const auto& [from, to] : {std::pair{"", "module."},
                                 {"model.model.", "model._orig_mod.model."},
                                 {"model.model.", "model."},
                                 {"base_model.model.", ""},
                                 {".weight", ".default.weight"}}) {
    adapter.tensors.clear();
    for (const auto& [name, tensor] : bare) adapter.tensors[replaced(name, from, to)] = tensor;
    adapter.save();
    const Adapter::Factors found = load_adapter(adapter.path(), weights)->factors.at("q_weight").at(0);
    EXPECT_TRUE(found.shrink == expected.shrink && found.expand == expected.expand) << to;
  }
}

TEST(AdapterFile, WhatAFolderHoldsInItsPlaceIsNamed) {
  const std::vector<Weight> weights = weights_of(parse_config(config_of("llama2"), "llama2"));
  EXPECT_THAT([&] { load_adapter(TestCheckpoint(config_of("llama2")).path(), weights); },
              is_refused("whole model"));
  const TestAdapter adapter("llama2", 4, {"q_proj"});
  rename(adapter.path() / "adapter_model.safetensors", adapter.path() / "adapter_model.bin");
  EXPECT_THAT([&] { load_adapter(adapter.path(), weights); },
              is_refused("adapter_model.bin", "save_pretrained"));
}

TEST(AdapterFile, HasEveryTensorAppliedOrIsRefused) {
  const std::vector<Weight> weights = weights_of(parse_config(config_of("llama2"), "llama2"));
  const auto loading = [&](const std::function<void(TestAdapter&)>& damage) {
    return [&weights, damage] {
      TestAdapter adapter("llama2", 4, {"q_proj"});
      damage(adapter);
      adapter.save();
      load_adapter(adapter.path(), weights);
    };
  };
  for (const std::string name : {"base_model.model.lm_head.lora_A.weight", "base_model.model.lm_head.weight",
                                 "base_model.model.model.layers.0.self_attn.q_proj.base_layer.bias",
                                 "student.layers.0.self_attn.q_proj.lora_A.weight",
                                 "base_model.model.model.layers.9.self_attn.q_proj.lora_A.weight",
                                 "base_model.model.model.layers.0.self_attn.q_proj.lora_magnitude_vector"}) {
    EXPECT_THAT(loading([&](TestAdapter& a) { a.tensors[name] = {{1}, {0}}; }), is_refused(name));
  }
  EXPECT_THAT(loading([](TestAdapter& a) { a.tensors.clear(); }), is_refused("no tensors"));
  EXPECT_THAT(loading([](TestAdapter& a) { a.tensors.erase(kQuery + ".lora_B.weight"); }),
              is_refused("lora_B.weight is missing"));
  EXPECT_THAT(loading([](TestAdapter& a) { a.config = replaced(a.config, "4", "5"); }),
              is_refused("has shape [4,", "imply [5,"));
  EXPECT_THAT(loading([](TestAdapter& a) { a.tensors[kQuery + ".lora_A.weight"].values[3] = NAN; }),
              is_refused("holds nan"));
}

}  // namespace
}  // namespace headrace::llm
