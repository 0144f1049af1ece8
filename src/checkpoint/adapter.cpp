#include "checkpoint/adapter.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <set>

#include "checkpoint/adapter_config.h"
#include "checkpoint/folder.h"
#include "checkpoint/safetensors.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

/// A row is multiplied by other rows' adapters too, and masked afterwards, so no such sum may overflow.
constexpr double kLargestWeight = 65536;

/// VeLoRA and MonteCLoRA save state that inference does not read.
bool is_for_training(std::string_view name) {
  return name.find(".lora_velora_") != std::string_view::npos ||
         name.find(".lora_monteclora_sampler") != std::string_view::npos;
}

/// Reads the factors of linear layers, and knows which of the file's tensors it has not read.
class FactorReader {
 public:
  explicit FactorReader(const std::filesystem::path& path) : source_(path.string()) {
    add_tensors(path, tensors_);
    std::erase_if(tensors_, [](const auto& entry) { return is_for_training(entry.second.name); });
    require(!tensors_.empty(), "{}: has no tensors, so the adapter would change nothing", source_);
  }

  /// The parts of a fused projection share its A, and each has its own rows of B.
  Adapter::Factors read(const Weight& weight, const Slice& slice, const AdapterConfig& config) {
    const std::string a = slice.module + ".lora_A.weight", b = slice.module + ".lora_B.weight";
    if (!tensors_.contains(a) && !tensors_.contains(b)) return {};
    const auto [rank, scale] = config(slice.module);
    Adapter::Factors factors{rank, read_scaled(a, {rank, weight.layout.cols}, 1)};
    const std::vector<uint16_t> stored = read_scaled(b, {slice.shape[0], rank}, scale);
    for (size_t r = 0; r < rank; ++r) {
      for (size_t output = 0; output < weight.layout.rows; ++output)
        factors.expand.push_back(stored[(slice.first_row + weight.stored_output(output)) * rank + r]);
    }
    return factors;
  }

  void require_all_read() const {
    for (const auto& [name, tensor] : tensors_) {
      require(read_.contains(name),
              "{}: tensor {} is not lora_A or lora_B of a projection in one of the model's layers; if the "
              "adapter is for this model, merge it with PEFT's merge_and_unload",
              source_, tensor.name);
    }
  }

 private:
  std::vector<uint16_t> read_scaled(const std::string& name, const std::vector<uint64_t>& shape,
                                    double scale) {
    require(tensors_.contains(name), "{}: tensor {} is missing", source_, name);
    read_.insert(name);
    const FileTensor& tensor = tensors_.at(name);
    tensor.require_shape(shape, "the model and adapter_config.json imply");
    std::vector<uint16_t> values;
    for (const float stored : read_floats(*tensor.file, tensor)) {
      const double value = scale * stored;
      require(std::abs(value) <= kLargestWeight, "{}: tensor {} holds {} after scaling, but the limit is {}",
              source_, tensor.name, value, kLargestWeight);
      values.push_back(to_bf16(static_cast<float>(value)));
    }
    return values;
  }

  std::string source_;
  TensorIndex tensors_;
  std::set<std::string> read_;
};

}  // namespace

std::shared_ptr<const Adapter> load_adapter(const std::filesystem::path& folder,
                                            std::span<const Weight> weights) {
  static std::atomic<uint64_t> loads = 0;
  const std::filesystem::path json = adapter_file(folder, kAdapterConfigFile);
  const AdapterConfig config = parse_adapter_config(read_text(json), json.string());
  FactorReader reader(adapter_file(folder, kAdapterWeightsFile));

  const auto adapter = std::make_shared<Adapter>();
  adapter->id = ++loads;
  for (const Weight& weight : weights) {
    if (weight.kind != WeightKind::kLinear) continue;
    for (uint32_t plane = 0; plane < weight.layout.planes; ++plane) {
      Adapter::Factors factors = reader.read(weight, weight.planes[plane], config);
      if (factors.rank == 0) continue;
      adapter->rank = std::max(adapter->rank, factors.rank);
      adapter->factors.try_emplace(weight.name, weight.layout.planes).first->second[plane] =
          std::move(factors);
    }
  }
  reader.require_all_read();
  return adapter;
}

}  // namespace headrace::llm
