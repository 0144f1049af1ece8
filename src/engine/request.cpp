#include "engine/request.h"

#include <algorithm>
#include <utility>

#include "engine/runner.h"
#include "isa/require.h"
#include "ops/sample/cpu.h"

namespace headrace::llm {

RequestState::RequestState(const Model& model, RequestId id, Request request)
    : id_(id),
      request_(std::move(request)),
      sampling_(sample_settings_of(settings(), request_.choice)),
      tokens_(std::move(request_.prompt)),
      prompt_length_(tokens_.size()) {
  model.require_prompt(tokens_);
  const GenerationConfig& config = model.generation_config();
  const std::optional<uint32_t> least = settings().min_tokens, most = settings().max_tokens;
  earliest_end_ = least ? prompt_length_ + *least : config.min_length.value_or(0);
  const uint64_t end = most ? prompt_length_ + *most : config.max_length.value_or(UINT32_MAX);
  end_ = std::min<uint64_t>(model.capacity().context, end);
  require(
      most || prompt_length_ < end || prompt_length_ == model.capacity().context,
      "the prompt has {} tokens, but max_length in generation_config.json is {}; max_tokens overrides that",
      prompt_length_, end);
}

void RequestState::admit(uint32_t cached_tokens) {
  if (cached_tokens_) return;
  cached_tokens_ = cached_tokens;
  queued_seconds_ = std::chrono::duration<float>(Clock::now() - made_).count();
}

std::vector<float>* RequestState::logits_wanted() {
  return settings().logits || settings().logprobs || draws_on_host() ? &logits_ : nullptr;
}

std::optional<Event> RequestState::take(int32_t drawn) {
  return drawn != ops::kNoToken && draws_on_host() ? draw() : append(drawn);
}

std::optional<Event> RequestState::allow(TokenMask mask) {
  if (std::ranges::all_of(mask, [](uint8_t bits) { return bits == 0; }))
    return Event{.id = id_, .error = "the guide allows no token"};
  allowed_ = std::move(mask);
  return awaits_mask() ? draw() : std::nullopt;
}

std::optional<Event> RequestState::draw() {
  if (request_.guided && !allowed_) return std::nullopt;
  std::vector<float> processed = logits_;
  process_logits(processed, settings(), history(), std::exchange(allowed_, std::nullopt));
  return append(cpu::draw_token(processed, sampling_, static_cast<int32_t>(tokens_.size() - 1)));
}

Event RequestState::append(int32_t token) {
  if (token == ops::kNoToken) return {.id = id_, .error = not_finite_at(tokens_.size() - 1)};
  tokens_.push_back(token);
  Event event{.id = id_,
              .token = token,
              .cached_tokens = cached_tokens_.value_or(0),
              .queued_seconds = queued_seconds_};
  if (const auto likeliest = settings().logprobs) event.logprobs = logprobs_of(logits_, token, *likeliest);
  if (settings().logits) event.logits = logits_;
  logits_.clear();
  if (tokens_left() == 0) event.finish = FinishReason::kLength;
  if (std::ranges::count(settings().stop_tokens, token) > 0) event.finish = FinishReason::kStop;
  return event;
}

}  // namespace headrace::llm
