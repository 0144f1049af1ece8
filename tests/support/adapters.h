// Small PEFT adapters that tests write for themselves.
#pragma once

#include <string>
#include <vector>

#include "isa/scalar.h"
#include "support/checkpoints.h"

namespace headrace::llm {

/// Random factors for each projection of the model whose name contains one of `targets`.
class TestAdapter : public TempFolder {
 public:
  static constexpr float kScale = 2;

  TestAdapter(const std::string& model, uint32_t rank, const std::vector<std::string>& targets = {"_proj"})
      : config(fmt::format(R"({{"peft_type": "LORA", "r": {}, "lora_alpha": {}}})", rank,
                           kScale * static_cast<float>(rank))),
        merged(hashed_weights(config_of(model))) {
    for (auto& [name, weight] : merged) {
      const auto is_target = [&](const std::string& target) {
        return name.find(target) != std::string::npos;
      };
      if (!name.ends_with("_proj.weight") || std::ranges::none_of(targets, is_target)) continue;
      const std::string module = "base_model.model." + name.substr(0, name.rfind('.'));
      const uint64_t outputs = weight.shape[0], inputs = weight.shape[1];
      const TestTensor& a = tensors[module + ".lora_A.weight"] = random(rank, inputs, rank);
      const TestTensor& b = tensors[module + ".lora_B.weight"] = random(outputs, rank, rank);
      weight.dtype = "F32";
      for (size_t i = 0; i < weight.values.size(); ++i) {
        for (uint32_t r = 0; r < rank; ++r)
          weight.values[i] += kScale * b.values[i / inputs * rank + r] * a.values[r * inputs + i % inputs];
      }
    }
    save();
  }

  void save() const {
    write("adapter_config.json", config);
    write("adapter_model.safetensors", safetensors(tensors));
  }

  std::string config;
  TestTensors tensors;
  TestTensors merged;  // the model's weights, with the adapter added to them

 private:
  TestTensor random(uint64_t rows, uint64_t cols, uint64_t seed) {
    TestTensor tensor{{rows, cols}, std::vector<float>(rows * cols), "F32"};
    for (float& value : tensor.values)
      value = (static_cast<float>(mix(mix(seed) + ++drawn_) % 1024) / 512 - 1) /
              std::sqrt(1.5F * static_cast<float>(cols));
    return tensor;
  }

  uint64_t drawn_ = 0;
};

}  // namespace headrace::llm
