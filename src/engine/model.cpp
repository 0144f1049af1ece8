#include "engine/model.h"

#include "engine/target.h"
#include "engine/weight_loader.h"
#include "isa/require.h"
#include "models/attention.h"
#include "models/drafters/pass.h"
#include "models/step.h"
#include "runtime/cpu_count.h"

namespace headrace::llm {

Model::Model(Device& device, const std::filesystem::path& folder, const LLMOptions& options,
             const Demand& demand)
    : device_(device),
      options_(options),
      grows_(demand.wanted_contexts == 0),
      costs_(costs_of(device)),
      config_(with_kv_cache(read_config(folder), options.kv_cache)),
      generation_config_(read_generation_config(folder, options.override_generation_config, config_.vocab)),
      compiler_(usable_cpus()) {
  require_drafting(options);
  if (!options_.progress) options_.progress = [](std::string_view, uint64_t, uint64_t) {};
  WeightLoader loader(device, folder, options_, config_, [this] { check_interrupt(); });
  shards_ = loader.shards();
  const uint64_t before = device.free_bytes();
  plan_capacity(config_, options, demand,
                memory(before));  // refuses a model that is too big before it is read
  buffers_ = loader.load();
  notices_ = loader.notices();
  capacity_ = plan_capacity(config_, options, demand, memory(before));
  write_frequencies(config_);
  if (config_.drafter) write_tables_of(*config_.drafter);
  kv_groups_ = llm::kv_groups(config_);
  allocate_cache(capacity_);
}

void Model::write_frequencies(const Config& config) {
  for (size_t i = 0; i < config.ropes.size(); ++i) {
    const Rope& rope = config.ropes[i];
    Buffer& table = allocate(config.prefix + frequencies_name(i), frequencies_layout(rope));
    table.write(0, std::as_bytes(std::span(rope.frequencies)));
    if (!rope.long_frequencies.empty()) table.write(1, std::as_bytes(std::span(rope.long_frequencies)));
  }
}

void Model::write_tables_of(const DraftModel& drafter) {
  write_frequencies(drafter.config);
  const std::span tokens(drafter.head_tokens);
  if (tokens.empty()) return;
  allocate(tensors::kHeadTokens, {.dtype = DType::kI32, .rows = static_cast<uint32_t>(tokens.size())})
      .write(0, std::as_bytes(tokens));
}

Memory Model::memory(uint64_t free_bytes) const {
  return {free_bytes, is_on_gpu(), std::bind_front(&Shards::bytes_on_rank, &shards_)};
}

void Model::allocate_cache(const Capacity& capacity) {
  const std::map<std::string, Layout> layouts = cache_layouts(config_, capacity);
  for (const auto& [name, layout] : layouts) {
    for (const auto& [key, buffer] : bindings_of(name, buffers_)) buffers_.erase(key);
  }
  for (const auto& [name, layout] : layouts) allocate(name, layout);
  capacity_ = capacity;
  pages_ = Pages(config_, capacity);
}

Capacity Model::capacity_for(std::span<const uint32_t> lengths) const {
  if (!grows_) return capacity_;
  const auto room = [&] {
    Memory own = memory(device_.free_bytes());
    own.free_bytes += own.taken_by(config_, capacity_);
    return own;
  };
  return grown_capacity(config_, options_, capacity_, lengths, room);
}

void Model::resize_cache(const Capacity& capacity) {
  try {
    allocate_cache(capacity);
  } catch (const InputError&) {
    allocate_cache(capacity_);
  }
}

void Model::check_interrupt() const {
  if (interrupted()) throw Interrupted("");
}

Buffer& Model::allocate(const std::string& name, const Layout& layout) {
  return *shards_.allocate(device_, name, name, layout, buffers_);
}

std::shared_ptr<Buffer> Model::logits(uint32_t rows) {
  std::shared_ptr<Buffer>& buffer = logits_[rows];
  if (!buffer)
    buffer =
        device_.allocate({.dtype = DType::kF32, .rows = rows, .cols = config_.vocab}, Residence::kDevice);
  return buffer;
}

void Model::copy_page(CacheKind kind, int32_t from, int32_t to, uint32_t rows) {
  const auto copy = [&](const std::string& name) {
    buffers_.at(name)->copy_rows(from * pages_.page_rows(), to * pages_.page_rows(), rows);
  };
  for (const KvGroup& group : kv_groups_) {
    if (kind_of(group) == kind) copy(group.name(tensors::kCache));
  }
  if (pages_.hidden_kind() == kind) copy(tensors::kHidden);
}

CompileQueue::Ticket Model::start_compile(std::function<Graph()> make_graph, std::string key) {
  return compiler_.start([this, make_graph = std::move(make_graph), key = std::move(key)](const auto& check) {
    return compile_tuned(make_graph(), device_, {.costs = costs_, .check_interrupt = check}, key);
  });
}

void Model::await(const CompileQueue::Ticket& ticket) {
  options_.progress("compiling", compiled_, 0);
  compiler_.await(ticket, [this] { check_interrupt(); });
  compiled_ += 1;
  options_.progress("compiling", compiled_, compiled_);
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
