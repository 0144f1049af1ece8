#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "headrace/llm.h"

namespace headrace::llm {

/// Runs an engine on the calling thread, for one call at a time.
class Session {
 public:
  explicit Session(Model& model, std::shared_ptr<const Adapter> adapter = {});

  /// See LLM::stream.
  Generation stream(std::span<const int32_t> prompt, const GenerateOptions& options,
                    const std::function<bool(int32_t)>& on_token);

  /// See LLM::generate_all. If `on_token` returns false, that request ends.
  std::vector<Generation> generate_all(std::span<const std::vector<int32_t>> prompts,
                                       const GenerateOptions& options,
                                       const std::function<bool(int32_t)>& on_token = {});

  /// Feeds `tokens` to the model: the first `prefilled` as a prompt, and each other through a decode step.
  /// Returns those steps' logits, [tokens.size() - prefilled, vocab].
  /// It uses neither the adapter nor the prefix cache.
  std::vector<float> forced_logits(std::span<const int32_t> tokens, uint32_t prefilled);

 private:
  /// A request's id is the number of its result.
  struct Call {
    const std::function<bool(int32_t)>& on_token;
    std::vector<Generation> results;
    std::vector<RequestId> cancelled;
  };

  void on_event(const Event& event);
  void abandon(bool trust_cache);

  Model& model_;
  std::shared_ptr<const Adapter> adapter_;
  Engine engine_;
  Call* call_ = nullptr;
};

}  // namespace headrace::llm
