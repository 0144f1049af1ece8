#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "headrace/llm.h"
#include "llm/decode.h"
#include "llm/model.h"
#include "llm/prefill.h"

namespace headrace::llm {

/// One sequence on a model, which stays in the cache from one request to the next.
class Session {
 public:
  explicit Session(Model& model)
      : model_(model), sequence_(model.pages()), prefill_(model), decode_(model, 1) {}

  /// See LLM::stream.
  Generation stream(std::span<const int32_t> prompt, const GenerateOptions& options,
                    const std::function<bool(int32_t)>& on_token);

  /// See forced_logits in inspect.h. Nothing of an earlier request is reused.
  std::vector<float> forced_logits(std::span<const int32_t> tokens, uint32_t prefilled);

 private:
  Model& model_;
  Sequence sequence_;
  Prefill prefill_;
  Decode decode_;
  bool streaming_ = false;
};

}  // namespace headrace::llm
