#include "support/checkpoints.h"

#include <fmt/ranges.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "base/input_file.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "isa/require.h"
#include "models/step.h"

namespace headrace::llm {
namespace {

std::filesystem::path folder_of(const std::string& model) {
  const char* data = std::getenv("HEADRACE_TEST_DATA");  // NOLINT(concurrency-mt-unsafe): no writer
  return std::filesystem::path(data != nullptr ? data : HEADRACE_DEFAULT_TEST_DATA) / "models" / model;
}

template <class T>
void append_bytes(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// For zero, and for values that are normal in f16.
uint16_t to_f16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  if (value == 0) return 0;
  return static_cast<uint16_t>((bits >> 16 & 0x8000) | (((bits & 0x7FFFFFFF) >> 13) - ((127 - 15) << 10)));
}

TestTensor hashed_tensor(const Slice& slice, const Weight& weight, bool large_biases) {
  const uint64_t cols = slice.shape.back(), rows = slice.shape.size() == 1 ? 1 : slice.shape[0];
  const bool is_matrix = !weight.is_vector();
  TestTensor tensor{.shape = slice.shape};
  const float scale = is_matrix ? std::ldexp(1.0F, 1 - static_cast<int>(std::bit_width(cols) - 1) / 2) : 1;
  const bool raised = large_biases && (weight.name == "q_bias" || weight.name == "k_bias");
  const bool silenced = large_biases && weight.name == "k_weight";

  uint64_t key = 0;
  for (const char c : slice.tensor()) key = mix(key + c);
  for (uint32_t i = 0; i < rows * cols; ++i) {
    const auto bits = static_cast<int>(mix(key + i) >> 56);
    float value = static_cast<float>(bits - 128) / 128 * scale;
    if (weight.kind == WeightKind::kNorm) value = 0.5F + static_cast<float>(bits >> 1) / 128;
    if (raised && i % 32 == 31) value = 300;
    if (silenced && i / cols % 32 == 31) value = 0;
    tensor.values.push_back(value);
  }
  return tensor;
}

}  // namespace

std::string raw_safetensors(std::string_view header, std::string_view data) {
  std::string file;
  append_bytes(file, uint64_t{header.size()});
  return file.append(header).append(data);
}

std::string safetensors(const TestTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const size_t start = data.size();
    const bool is_f32 = tensor.dtype == "F32";
    const auto narrow = tensor.dtype == "F16" ? to_f16 : to_bf16;
    for (const float value : tensor.values)
      is_f32 ? append_bytes(data, value) : append_bytes(data, narrow(value));
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, tensor.dtype,
                          tensor.shape, start, data.size());
  }
  header += header.size() % 2 == 0 ? "}" : "} ";
  return raw_safetensors(header, data);
}

std::string config_of(const std::string& model) { return read_text(folder_of(model) / "config.json"); }

TestTensors hashed_weights(std::string_view config) {
  const bool large_biases = Json::parse(config, "config.json")["test_large_biases"].is_truthy();
  TestTensors tensors;
  for (const Weight& weight : weights_of(parse_config(config, "config.json"))) {
    for (uint32_t plane = 0; plane < weight.layout.planes; ++plane) {
      for (const Slice& slice : weight.slices_of(plane))
        tensors[slice.tensor()] = hashed_tensor(slice, weight, large_biases);
    }
  }
  return tensors;
}

TestTensors poisoned_weights(std::string_view config) {
  TestTensors tensors = hashed_weights(config);
  TestTensor& embedding = tensors.at("model.embed_tokens.weight");
  embedding.values[kPoisoned * embedding.shape[1] + 3] = NAN;
  return tensors;
}

TestCheckpoint::TestCheckpoint(std::string_view config, const TestTensors& tensors) {
  write("config.json", config);
  write("model.safetensors", safetensors(tensors));
}

Reference reference_of(const std::string& model) {
  const InputFile file(folder_of(model) / "reference.safetensors");
  const auto tensors = read_safetensors(file);
  Reference reference{.bf16_error = read_floats(file, tensors.at("bf16_error")).at(0)};
  for (const float token : read_floats(file, tensors.at("tokens")))
    reference.tokens.push_back(static_cast<int32_t>(token));

  const StoredTensor& kept = tensors.at("logits");
  const std::vector<float> logits = read_floats(file, kept);
  const auto vocab = static_cast<ptrdiff_t>(kept.shape.at(1));
  std::vector<float> positions(kept.shape.at(0));
  std::iota(positions.begin(), positions.end(),
            static_cast<float>(reference.tokens.size() - positions.size()));
  if (tensors.contains("positions")) positions = read_floats(file, tensors.at("positions"));
  reference.logits.resize(reference.tokens.size());
  for (auto row = logits.begin(); const float position : positions) {
    reference.logits.at(static_cast<size_t>(position)).assign(row, row + vocab);
    row += vocab;
  }
  return reference;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  const size_t at = text.find(from);
  ensure(at != std::string::npos, "the text to replace is there");
  return text.replace(at, from.size(), to);
}

}  // namespace headrace::llm
