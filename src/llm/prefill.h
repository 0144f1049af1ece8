#pragma once

#include <cstdint>
#include <span>

#include "llm/model.h"
#include "llm/pipeline.h"

namespace headrace::llm {

/// Puts known tokens into the cache, kPrefillRows at a step.
class Prefill {
 public:
  explicit Prefill(Model& model);

  /// Appends `tokens` to the sequence. If it throws, those of the steps that closed have been appended.
  void run(Sequence& sequence, std::span<const int32_t> tokens);

 private:
  Pipeline pipeline_;
  uint32_t spare_slot_;
};

}  // namespace headrace::llm
