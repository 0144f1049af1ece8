// One request, from its prompt to its last token. No device is involved.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/adapter.h"
#include "engine/logits.h"
#include "engine/model.h"
#include "headrace/llm.h"

namespace headrace::llm {

using RequestId = uint64_t;

struct Request {
  std::vector<int32_t> prompt;
  Settings settings;  // from Model::resolve
  std::shared_ptr<const Adapter> adapter;
  bool guided = false;  // each token must be one that Engine::allow has named
  uint32_t choice = 0;  // its number among the choices for one prompt
};

/// A token of a request, or its end. A request's last event has `finish` or `error`, unless it is cancelled.
struct Event {
  RequestId id = 0;
  std::optional<int32_t> token;
  std::vector<Logprob> logprobs;  // as logprobs_of() gives them, of the plain logits
  std::vector<float> logits;      // with GenerateOptions::logits
  uint32_t cached_tokens = 0;
  float queued_seconds = 0;  // until it first joined the batch
  std::optional<FinishReason> finish;
  std::string error;

  bool is_last() const { return finish || !error.empty(); }
};

/// The tokens of a request so far, and how the next is drawn.
class RequestState {
 public:
  /// Throws InputError if the request is invalid. It reads only what is constant in the model.
  RequestState(const Model& model, RequestId id, Request request);

  RequestId id() const { return id_; }
  const std::shared_ptr<const Adapter>& adapter() const { return request_.adapter; }
  /// If the host draws, the device's draw only has to find logits that are not finite, and greedy is
  /// quickest.
  ops::SampleSettings sampling() const { return draws_on_host() ? ops::SampleSettings{} : sampling_; }

  /// The prompt, and what has been drawn.
  std::span<const int32_t> tokens() const { return tokens_; }
  uint32_t tokens_left() const { return end_ - static_cast<uint32_t>(tokens_.size()); }

  /// Notes that the request has joined the batch. Only the first call counts.
  void admit(uint32_t cached_tokens);

  /// Where a step is to leave the logits, if they are needed.
  std::vector<float>* logits_wanted();
  bool draws_on_host() const { return request_.guided || needs_processing(settings(), history()); }

  /// Takes what the device drew. A guided request has no event until it is told which tokens it may draw.
  std::optional<Event> take(int32_t drawn);
  std::optional<Event> allow(TokenMask mask);
  bool awaits_mask() const { return !logits_.empty(); }
  /// Drops the pending logits, since the step for the latest token will run again.
  void rewind() { logits_.clear(); }

 private:
  using Clock = std::chrono::steady_clock;

  const GenerateOptions& settings() const { return *request_.settings; }
  History history() const { return {tokens_, prompt_length_, tokens_.size() >= earliest_end_}; }
  std::optional<Event> draw();
  Event append(int32_t token);

  RequestId id_;
  Request request_;  // whose prompt has moved to tokens_
  ops::SampleSettings sampling_;
  std::vector<int32_t> tokens_;
  size_t prompt_length_;
  uint64_t earliest_end_ = 0;  // the length that tokens_ must have before an end token
  uint32_t end_ = 0;           // the greatest length that tokens_ may have
  Clock::time_point made_ = Clock::now();
  std::optional<uint32_t> cached_tokens_;
  float queued_seconds_ = 0;
  std::vector<float> logits_;
  std::optional<TokenMask> allowed_;
};

}  // namespace headrace::llm
