#include "checkpoint/quantisation.h"

#include "support/checkpoints.h"

namespace headrace::llm {
namespace {

const std::string kUpProj = "model.layers.1.mlp.up_proj", kQProj = "model.layers.10.self_attn.q_proj";

Quantisation stated(const std::string& members) {
  return parse_quantisation(Json::parse(R"({"quantization_config": {)" + members + "}}", "config.json"));
}

std::string compressed(const std::string& weights,
                       const std::string& others = R"("format": "pack-quantized")") {
  return R"("quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"], "weights": {)" +
         weights + "}}}, " + others;
}

const std::string kGptq = R"("quant_method": "gptq", "bits": 4, "group_size": 128)";
const std::string kW4 = R"("num_bits": 4, "group_size": 32)";

TEST(Quantisation, WhatIsNotBuiltIsRefusedByName) {
  for (const auto& [members, named] : std::vector<std::pair<std::string, std::string>>{
           {R"("quant_method": "bitsandbytes")", R"(quant_method is "bitsandbytes")"},
           {R"("bits": 4, "group_size": 64)", "quant_method is absent"},
           {R"("quant_method": "fp8", "fmt": "e5m2")", R"(fmt is "e5m2")"},
           {R"("quant_method": "fp8", "weight_block_size": [1, 32])", "weight_block_size[1] is 32"},
           {R"("quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV")", "GEMV"},
           {R"("quant_method": "awq", "bits": 4, "group_size": 16)", "group_size is 16"},
           {R"("quant_method": "gptq", "bits": 8, "group_size": 128)", "bits is 8"},
           {kGptq + R"(, "desc_act": true)", "desc_act is true"},
           {kGptq + R"(, "checkpoint_format": "marlin")", "marlin"},
           {kGptq + R"(, "dynamic": {"+:.*down_proj": {"bits": 3}})", "bits is 3"},
           {R"("quant_algo": "W4A8_AWQ")", "W4A8_AWQ"},
           {R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}})", "INT8"},
           {compressed(R"("num_bits": 8, "strategy": "channel")"), "num_bits is 8"},
           {compressed(R"("num_bits": 8, "type": "float", "strategy": "group")"), R"(strategy is "group")"},
           {compressed(kW4 + R"(, "actorder": "group")"), "actorder"},
           {compressed(kW4, R"("format": "marlin-24")"), "marlin-24"},
           {compressed(kW4, R"("sparsity_config": {"format": "sparse-24-bitmask"})"), "sparsity_config"},
           {compressed(kW4, R"("transform_config": {"config_groups": {"R1": {}}})"), "transform_config"},
           {compressed(kW4, R"("ignore": ["re:("])"), "ignore[0]"}}) {
    EXPECT_THAT([&] { stated(members); }, is_refused("config.json: quantization_config.", named));
  }
}

TEST(Quantisation, AnOrderThatChangesOnlyTheCalibrationIsAccepted) {
  for (const std::string& members : {kGptq + R"(, "desc_act": true, "static_groups": true)",
                                     replaced(kGptq, "128", "-1") + R"(, "desc_act": true)",
                                     compressed(kW4 + R"(, "actorder": "weight")")}) {
    EXPECT_EQ(stated(members).scheme_of(kUpProj).value_or(Scheme{}).codes, Codes::kInt4);
  }
}

TEST(Quantisation, SaysWhichModulesHaveWhichEncoding) {
  using enum Encoding;
  const auto encodings = [](const std::string& members) {
    std::vector<Encoding> found;
    for (const std::string& module : {kUpProj, kQProj, std::string("lm_head")}) {
      const std::optional<Scheme> scheme = stated(members).scheme_of(module);
      found.push_back(scheme ? scheme->encoding() : kRows);
    }
    return found;
  };
  const auto are = [](auto... expected) { return testing::ElementsAre(expected...); };
  EXPECT_THAT(encodings(R"("quant_method": "fp8", "modules_to_not_convert": ["model.layers.1", "q"])"),
              are(kRows, kFp8, kRows));
  EXPECT_THAT(encodings(R"("quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"])"),
              are(kMxfp4, kRows, kRows));
  EXPECT_THAT(encodings(compressed(kW4, R"("ignore": ["re:.*(q|k)_proj$"])")),
              are(kInt4G32, kRows, kInt4G32));
  EXPECT_THAT(
      encodings(kGptq + R"(, "lm_head": true, "dynamic": {"-:.*up_": {}, ".*q_": {"group_size": 32}})"),
      are(kRows, kInt4G32, kInt4));
  EXPECT_THAT(encodings(R"("quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1.mlp*"])"),
              are(kRows, kNvfp4, kRows));
  EXPECT_THAT(encodings(R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {
                             "lm_head": {"quant_algo": "FP8"}, "model.layers.1.mlp": {"quant_algo": "NVFP4"}})"),
              are(kNvfp4, kRows, kFp8));
  EXPECT_THAT(encodings(R"("quant_algo": null, "kv_cache_quant_algo": "FP8")"), are(kRows, kRows, kRows));
}

}  // namespace
}  // namespace headrace::llm
