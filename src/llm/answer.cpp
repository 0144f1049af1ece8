#include "llm/answer.h"

#include <algorithm>
#include <utility>

#include "llm/decode.h"
#include "ops/sample/cpu.h"

namespace headrace::llm {

Answer::Answer(const Model& model, RequestId id, Request request)
    : id_(id),
      request_(std::move(request)),
      tokens_(std::move(request_.prompt)),
      prompt_length_(tokens_.size()) {
  const GenerateOptions& options = request_.options;
  model.require_prompt(tokens_);
  require_shaping(request_.shaping, model.config().vocab);
  settings_ = choose_sampling(model.generation_config(), options);
  end_ =
      std::min<uint64_t>(model.capacity().context, tokens_.size() + options.max_tokens.value_or(UINT32_MAX));
  if (options.ignore_eos) return;
  end_tokens_ = model.generation_config().end_tokens;
  end_tokens_.insert(end_tokens_.end(), options.stop_tokens.begin(), options.stop_tokens.end());
}

std::vector<float>* Answer::logits_wanted() {
  return request_.options.logits || request_.shaping.logprobs || draws_on_host() ? &logits_ : nullptr;
}

std::optional<Event> Answer::take(int32_t drawn) {
  return drawn != ops::kNoToken && draws_on_host() ? draw() : append(drawn);
}

std::optional<Event> Answer::allow(TokenMask mask) {
  if (std::ranges::all_of(mask, [](uint8_t bits) { return bits == 0; }))
    return Event{.id = id_, .error = "the guide allows no token"};
  allowed_ = std::move(mask);
  return awaits_mask() ? draw() : std::nullopt;
}

std::optional<Event> Answer::draw() {
  if (request_.shaping.guided && !allowed_) return std::nullopt;
  std::vector<float> shaped = logits_;
  reshape(shaped, request_.shaping, tokens_, prompt_length_, std::exchange(allowed_, std::nullopt));
  return append(cpu::draw_token(shaped, settings_, static_cast<int32_t>(tokens_.size() - 1)));
}

Event Answer::append(int32_t token) {
  if (token == ops::kNoToken) return {.id = id_, .error = not_finite_at(tokens_.size() - 1)};
  tokens_.push_back(token);
  Event event{.id = id_, .token = token, .cached_tokens = cached_tokens_.value_or(0)};
  if (const auto likeliest = request_.shaping.logprobs)
    event.logprobs = logprobs_of(logits_, token, *likeliest);
  if (request_.options.logits) event.logits = logits_;
  logits_.clear();
  if (tokens_left() == 0) event.finish = FinishReason::kLength;
  if (std::ranges::count(end_tokens_, token) > 0) event.finish = FinishReason::kStop;
  return event;
}

}  // namespace headrace::llm
