#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/generation_config.h"
#include "compiler/costs.h"
#include "engine/compile_queue.h"
#include "engine/drafter.h"
#include "engine/pages.h"
#include "engine/shards.h"
#include "graph/graph.h"
#include "headrace/llm.h"
#include "models/capacity.h"
#include "runtime/device.h"

namespace headrace::llm {

/// A model's weights and caches on a device, which all its programs share.
class Model {
 public:
  /// Checks the files and the room on the device before it allocates anything.
  Model(Device& device, const std::filesystem::path& folder, const LLMOptions& options,
        const Demand& demand = {});
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  Device& device() const { return device_; }
  const Config& config() const { return config_; }
  const GenerationConfig& generation_config() const { return generation_config_; }
  /// As llm::resolve, for this checkpoint.
  Settings resolve(GenerateOptions options, const GenerateOptions& fallbacks = {}) const {
    return llm::resolve(generation_config_, config_.vocab, std::move(options), fallbacks);
  }
  Drafting drafting() const { return drafting_of(options_, config_); }
  const Capacity& capacity() const { return capacity_; }
  const Bindings& buffers() const { return buffers_; }
  std::span<const KvGroup> kv_groups() const { return kv_groups_; }
  Pages& pages() { return pages_; }

  /// The buffer for the logits of this many rows, which all programs share.
  std::shared_ptr<Buffer> logits(uint32_t rows);

  /// What the cache should have for sequences of these lengths at once. It is never less than now.
  Capacity capacity_for(std::span<const uint32_t> lengths) const;
  /// Replaces the cache with an empty one, of the old size if the device has no room for the new. No sequence
  /// may have pages, and no program may be loaded.
  void resize_cache(const Capacity& capacity);

  /// Copies the first rows of a page in every layer of a kind.
  void copy_page(CacheKind kind, int32_t from, int32_t to, uint32_t rows);

  const Costs& costs() const { return costs_; }

  /// Starts to compile for the device through the user's cache, with the schedule that was tuned for `key` if
  /// any. Another thread calls `make_graph`. The ticket must not outlive the model.
  CompileQueue::Ticket start_compile(std::function<Graph()> make_graph, std::string key);
  /// Waits until the program is ready, while it reports progress and looks for an interrupt.
  void await(const CompileQueue::Ticket& ticket);

  LLMInfo info(const std::string& passed_over) const;
  bool is_on_gpu() const { return device_.id() != "cpu"; }
  bool traces() const { return options_.trace; }
  bool interrupted() const { return options_.interrupted && options_.interrupted(); }

  /// Throws InputError unless the tokens are in the vocabulary and fit the context.
  void require_prompt(std::span<const int32_t> tokens) const;

 private:
  void check_interrupt() const;
  Memory memory(uint64_t free_bytes) const;
  void write_frequencies(const Config& config);
  void write_tables_of(const DraftModel& drafter);
  void allocate_cache(const Capacity& capacity);
  Buffer& allocate(const std::string& name, const Layout& layout);

  Device& device_;
  LLMOptions options_;
  uint32_t compiled_ = 0;  // programs so far
  bool grows_;
  Costs costs_;
  Config config_;
  GenerationConfig generation_config_;
  std::vector<std::string> notices_;
  Shards shards_;
  Capacity capacity_;
  std::vector<KvGroup> kv_groups_;
  Pages pages_{Capacity{}, {}};
  Bindings buffers_;
  std::map<uint32_t, std::shared_ptr<Buffer>> logits_;  // by rows
  CompileQueue compiler_;                               // last, since its threads read the others
};

}  // namespace headrace::llm
