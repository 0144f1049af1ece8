// One request, from its prompt to its last token. No device is involved.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/llm.h"
#include "llm/adapter.h"
#include "llm/model.h"
#include "llm/shaping.h"

namespace headrace::llm {

using RequestId = uint64_t;

struct Request {
  std::vector<int32_t> prompt;
  GenerateOptions options;
  std::shared_ptr<const Adapter> adapter;
  Shaping shaping;
};

/// What has become of a request. Its last event has `finish` or `error`, unless it is cancelled.
struct Event {
  RequestId id = 0;
  std::optional<int32_t> token;
  std::vector<Logprob> logprobs;  // as logprobs_of() gives them, before any shaping
  std::vector<float> logits;      // with GenerateOptions::logits
  uint32_t cached_tokens = 0;
  std::optional<FinishReason> finish;
  std::string error;

  bool is_last() const { return finish || !error.empty(); }
};

class Answer {
 public:
  /// Throws InputError if the request is at fault. It reads only what is constant in the model.
  Answer(const Model& model, RequestId id, Request request);

  RequestId id() const { return id_; }
  const std::shared_ptr<const Adapter>& adapter() const { return request_.adapter; }
  const ops::SampleSettings& settings() const { return settings_; }

  /// The prompt, and what has been drawn.
  std::span<const int32_t> tokens() const { return tokens_; }
  uint32_t tokens_left() const { return end_ - static_cast<uint32_t>(tokens_.size()); }

  /// Only the first call counts.
  void found_cached(uint32_t tokens) { cached_tokens_ = cached_tokens_.value_or(tokens); }

  /// Where a step is to leave the logits, if they are needed.
  std::vector<float>* logits_wanted();
  bool draws_on_host() const { return request_.shaping.changes_logits(); }

  /// Takes what the device drew. A guided request has no event until it is told which tokens it may draw.
  std::optional<Event> take(int32_t drawn);
  std::optional<Event> allow(TokenMask mask);
  bool awaits_mask() const { return !logits_.empty(); }
  /// The step for the latest token will run again.
  void rewind() { logits_.clear(); }

 private:
  std::optional<Event> draw();
  Event append(int32_t token);

  RequestId id_;
  Request request_;  // whose prompt has moved to tokens_
  ops::SampleSettings settings_;
  std::vector<int32_t> tokens_, end_tokens_;
  size_t prompt_length_;
  uint32_t end_ = 0;  // the most that tokens_ may have
  std::optional<uint32_t> cached_tokens_;
  std::vector<float> logits_;
  std::optional<TokenMask> allowed_;
};

}  // namespace headrace::llm
