#include "engine/model.h"

#include "engine/target.h"
#include "engine/weight_loader.h"
#include "isa/require.h"
#include "models/step.h"

namespace headrace::llm {

Model::Model(Device& device, const std::filesystem::path& folder, const LLMOptions& options,
             const Demand& demand)
    : device_(device),
      options_(options),
      costs_(costs_of(device)),
      config_(read_config(folder)),
      generation_config_(read_generation_config(folder, options.override_generation_config, config_.vocab)) {
  if (!options_.progress) options_.progress = [](std::string_view, uint64_t, uint64_t) {};
  WeightLoader loader(device, folder, options_, config_, [this] { check_interrupt(); });
  const uint64_t free_bytes = device.free_bytes();
  plan_capacity(config_, options, demand, free_bytes);  // refuses a model that is too big before it is read
  buffers_ = loader.load();
  notices_ = loader.notices();
  capacity_ = plan_capacity(config_, options, demand, free_bytes);
  pages_ = PagePool(capacity_.pages, page_rows(config_));
  allocate(tensors::kFrequencies, frequencies_layout(config_))
      .write(0, std::as_bytes(std::span(config_.rope_frequencies)));
  allocate(tensors::kCache, cache_layout(config_, capacity_.pages));
}

void Model::check_interrupt() const {
  if (interrupted()) throw Interrupted("");
}

Buffer& Model::allocate(const std::string& name, const Layout& layout) {
  return *(buffers_[name] = device_.allocate(layout, Residence::kDevice));
}

void Model::copy_page(int32_t from, int32_t to, uint32_t rows) {
  Buffer& cache = *buffers_.at(tensors::kCache);
  std::vector<std::byte> data(rows * kv_row_bytes(config_));
  for (uint32_t layer = 0; layer < config_.layers; ++layer) {
    const uint64_t first = cache.layout().first_row(0, layer);
    cache.read(first + static_cast<uint64_t>(from) * pages_.page_rows(), data);
    cache.write(first + static_cast<uint64_t>(to) * pages_.page_rows(), data);
  }
}

Program Model::compile(const Graph& graph, std::string_view key) const {
  options_.progress("compiling", compiled_, 0);
  Program program =
      compile_tuned(graph, device_, {.costs = costs_, .check_interrupt = [this] { check_interrupt(); }}, key);
  compiled_ += 1;
  options_.progress("compiling", compiled_, compiled_);
  return program;
}

LLMInfo Model::info(const std::string& passed_over) const {
  return {.device = device_.id(),
          .device_name = device_.name(),
          .passed_over = passed_over,
          .vocab_size = config_.vocab,
          .max_context = capacity_.context,
          .notices = notices_};
}

void Model::require_prompt(std::span<const int32_t> tokens) const {
  require(!tokens.empty(), "the prompt is empty, but it needs at least one token");
  require(tokens.size() <= capacity_.context, "the prompt has {} tokens, but the context (max_context) is {}",
          tokens.size(), capacity_.context);
  for (const int32_t token : tokens) {
    require(token >= 0 && static_cast<uint32_t>(token) < config_.vocab,
            "token id {} is outside the vocabulary (vocab_size is {})", token, config_.vocab);
  }
}

}  // namespace headrace::llm
