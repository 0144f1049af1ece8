#include "checkpoint/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "base/input_file.h"
#include "checkpoint/adapter_config.h"
#include "checkpoint/folder.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weights.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

/// Every row of a batch meets every adapter, times zero. So no sum over one may overflow.
constexpr double kLargestWeight = 65536;

std::vector<uint16_t> transposed(const std::vector<uint16_t>& matrix, size_t cols) {
  std::vector<uint16_t> result(matrix.size());
  const size_t rows = matrix.size() / cols;
  for (size_t i = 0; i < matrix.size(); ++i) result[i % cols * rows + i / cols] = matrix[i];
  return result;
}

/// VeLoRA and MonteCLoRA save state that inference does not read.
bool is_for_training(std::string_view name) {
  return name.find(".lora_velora_") != std::string_view::npos ||
         name.find(".lora_monteclora_sampler") != std::string_view::npos;
}

/// Hands out each tensor of the file once.
class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : file_(path) {
    for (const auto& [name, tensor] : read_safetensors(file_)) {
      if (is_for_training(name)) continue;
      const auto [entry, is_new] = tensors_.try_emplace(canonical_name(name), Entry{name, tensor});
      require(is_new, "{}: tensor {} is also there as {}", file_.name(), name, entry->second.name);
    }
    require(!tensors_.empty(), "{}: has no tensors, so the adapter would change nothing", file_.name());
  }

  Adapter::Factors take(const Weight& weight, const std::string& module, const AdapterConfig& config) {
    const std::string a = name_of(module, 'A'), b = name_of(module, 'B');
    if (!tensors_.contains(a) && !tensors_.contains(b)) return {};
    const auto [rank, scale] = config(module);
    return {rank, take(a, {rank, weight.layout.cols}, 1, {}),
            transposed(take(b, {weight.layout.rows, rank}, scale, weight), rank)};
  }

  void require_all_taken() const {
    if (tensors_.empty()) return;
    refuse(
        "{}: tensor {} is not lora_A or lora_B of a projection in one of the model's layers; if the adapter "
        "is for "
        "this model, merge it with PEFT's merge_and_unload",
        file_.name(), tensors_.begin()->second.name);
  }

 private:
  struct Entry {
    std::string name;  // as stored
    StoredTensor tensor;
  };

  static std::string name_of(const std::string& module, char factor) {
    return fmt::format("{}.lora_{}.weight", module, factor);
  }

  /// With its rows in the order of the outputs of `like`.
  std::vector<uint16_t> take(const std::string& canonical, const std::vector<uint64_t>& shape, double scale,
                             const Weight& like) {
    const auto entry = tensors_.extract(canonical);
    require(!entry.empty(), "{}: tensor {} is missing", file_.name(), canonical);
    const auto& [name, tensor] = entry.mapped();
    require(tensor.shape == shape,
            "{}: tensor {} has shape {}, but the model and adapter_config.json imply {}", file_.name(), name,
            tensor.shape, shape);
    const std::vector<float> stored = read_floats(file_, tensor);
    std::vector<uint16_t> values;
    values.reserve(shape[0] * shape[1]);
    for (size_t row = 0; row < shape[0]; ++row) {
      for (size_t col = 0, first = like.stored_output(row) * shape[1]; col < shape[1]; ++col) {
        const double value = scale * stored[first + col];
        require(std::abs(value) <= kLargestWeight,
                "{}: tensor {} holds {} after scaling, but the limit is {}", file_.name(), name, value,
                kLargestWeight);
        values.push_back(to_bf16(static_cast<float>(value)));
      }
    }
    return values;
  }

  InputFile file_;
  std::map<std::string, Entry> tensors_;  // by canonical_name()
};

}  // namespace

std::shared_ptr<const Adapter> load_adapter(const std::filesystem::path& folder, const Config& config) {
  static std::atomic<uint64_t> loads = 0;
  const std::filesystem::path json = adapter_file(folder, kAdapterConfigFile);
  const AdapterConfig settings = parse_adapter_config(read_text(json), json.string());
  Reader reader(adapter_file(folder, kAdapterWeightsFile));

  const auto adapter = std::make_shared<Adapter>();
  adapter->id = ++loads;
  for (const Weight& weight : weights_of(config)) {
    if (!weight.is_projection()) continue;
    for (uint32_t layer = 0; layer < weight.layout.planes; ++layer) {
      const std::string& stored = weight.stored_names[layer];
      Adapter::Factors factors = reader.take(weight, stored.substr(0, stored.rfind('.')), settings);
      if (factors.rank == 0) continue;
      adapter->rank = std::max(adapter->rank, factors.rank);
      adapter->factors.try_emplace(weight.name, weight.layout.planes).first->second[layer] =
          std::move(factors);
    }
  }
  reader.require_all_taken();
  return adapter;
}

}  // namespace headrace::llm
