// Small checkpoints that tests write for themselves.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/error.h"
#include "support/temp_folder.h"

namespace headrace::llm {

struct TestTensor {
  std::vector<uint64_t> shape;
  std::vector<float> values;  // each exact in `dtype`
  std::string dtype = "BF16";
};

using TestTensors = std::map<std::string, TestTensor>;

/// A file with this header and data, whether or not they make sense.
std::string raw_safetensors(std::string_view header, std::string_view data);

/// The data starts at an odd offset, so that no tensor is aligned.
std::string safetensors(const TestTensors& tensors);

/// The config.json of a model in tests/data/models, or wherever HEADRACE_TEST_DATA says that folder is.
std::string config_of(const std::string& model);

/// The weights that tests/data/make_references.py gives the model with this config.json.
TestTensors hashed_weights(std::string_view config);

/// A token whose embedding holds a NaN in poisoned_weights().
constexpr int32_t kPoisoned = 60;
TestTensors poisoned_weights(std::string_view config);

/// A folder with config.json and model.safetensors.
class TestCheckpoint : public TempFolder {
 public:
  TestCheckpoint(std::string_view config, const TestTensors& tensors);
  explicit TestCheckpoint(std::string_view config) : TestCheckpoint(config, hashed_weights(config)) {}
};

/// What transformers made of a model in tests/data/models.
struct Reference {
  std::vector<int32_t> tokens;
  std::vector<std::vector<float>> logits;  // in float32, for each position; empty where they were not kept
  float bf16_error = 0;                    // the largest relative error of transformers in bf16
};

Reference reference_of(const std::string& model);

/// `from` must occur in the text.
std::string replaced(std::string text, std::string_view from, std::string_view to);

/// Matches a function that throws an InputError whose message has all of `parts`.
template <class... Parts>
auto is_refused(const Parts&... parts) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(std::string(parts))...));
}

}  // namespace headrace::llm
