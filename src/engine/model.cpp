#include "engine/model.h"

#include <cmath>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "engine/target.h"
#include "isa/require.h"
#include "models/family.h"
#include "models/step.h"

namespace headrace::llm {
namespace {

/// A matmul with such a matrix keeps the scale of its input, so activations stay finite at any depth.
void randomise(const Weight& weight, Buffer& buffer) {
  const float deviation = weight.is_vector() ? 0.1F : 1 / std::sqrt(static_cast<float>(weight.slice_cols()));
  buffer.fill_random(std::hash<std::string>()(weight.name), weight.kind == WeightKind::kNorm ? 1 : 0,
                     deviation);
}

}  // namespace

Model::Model(Device& device, const std::filesystem::path& folder, const LLMOptions& options,
             const Demand& demand)
    : device_(device),
      options_(options),
      costs_(costs_of(device)),
      config_(read_config(folder)),
      generation_config_(read_generation_config(folder, options.override_generation_config, config_.vocab)) {
  if (!options_.progress) options_.progress = [](std::string_view, uint64_t, uint64_t) {};
  std::optional<Checkpoint> checkpoint;
  if (!options.random_weights) checkpoint.emplace(folder, [this] { check_interrupt(); });
  if (checkpoint && config_.tied) config_.tied = checkpoint->tie_head();
  const std::vector<Weight> weights = weights_of(config_);
  if (checkpoint) {
    checkpoint->match(weights, config_.family->model_type);
    notices_ = checkpoint->notices();
  }
  capacity_ = plan_capacity(config_, options, demand, device.free_bytes());
  pages_ = PagePool(capacity_.pages, page_rows(config_));

  uint64_t done = 0, total = 0;
  for (const Weight& weight : weights) total += weight.layout.bytes();
  for (const Weight& weight : weights) {
    check_interrupt();
    options_.progress("loading", done, total);
    done += weight.layout.bytes();
    Buffer& buffer = allocate(weight.name, weight.layout);
    if (checkpoint) {
      checkpoint->upload(weight, buffer);
    } else {
      randomise(weight, buffer);
    }
  }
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
