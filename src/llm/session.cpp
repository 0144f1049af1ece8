#include "llm/session.h"

#include <algorithm>
#include <array>

#include "isa/require.h"

namespace headrace::llm {
namespace {

/// Refuses a call from within a callback, which would disturb the steps in flight.
class Exclusive {
 public:
  explicit Exclusive(bool& busy) : busy_(busy) {
    require(!busy, "the model is already generating");
    busy = true;
  }
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;
  ~Exclusive() { busy_ = false; }

 private:
  bool& busy_;
};

uint32_t common_prefix(std::span<const int32_t> a, std::span<const int32_t> b) {
  return static_cast<uint32_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

std::vector<int32_t> end_tokens(const GenerationConfig& defaults, const GenerateOptions& options) {
  if (options.ignore_eos) return {};
  std::vector<int32_t> tokens = defaults.end_tokens;
  tokens.insert(tokens.end(), options.stop_tokens.begin(), options.stop_tokens.end());
  return tokens;
}

}  // namespace

Generation Session::stream(std::span<const int32_t> prompt, const GenerateOptions& options,
                           const std::function<bool(int32_t)>& on_token) {
  const Exclusive exclusive(streaming_);
  model_.require_prompt(prompt);
  const Decode::Row row{&sequence_, prompt.back(), choose_sampling(model_.generation_config(), options)};
  const std::vector<int32_t> ends = end_tokens(model_.generation_config(), options);
  const uint32_t room = model_.capacity().context - static_cast<uint32_t>(prompt.size());
  const uint32_t steps = std::min(room, options.max_tokens.value_or(room));
  if (steps == 0) return {};

  // The prompt's last token goes through the decode step, which has the head.
  const std::span<const int32_t> known = prompt.first(prompt.size() - 1);
  Generation result{.cached_tokens = common_prefix(known, sequence_.tokens())};
  const auto listener = [&](std::span<const int32_t> tokens) {
    result.tokens.push_back(tokens[0]);
    if (on_token && !on_token(tokens[0])) result.finish_reason = FinishReason::kCancelled;
    if (std::ranges::count(ends, tokens[0]) > 0) result.finish_reason = FinishReason::kStop;
    return result.finish_reason == FinishReason::kLength;
  };
  try {
    sequence_.truncate(result.cached_tokens);
    prefill_.run(sequence_, known.subspan(result.cached_tokens));
    decode_.run({&row, 1}, steps, listener, options.logits ? &result.logits : nullptr);
  } catch (const DeviceError&) {
    sequence_.truncate(0);  // the fault may lie in what was cached
    throw;
  }
  if (model_.traces()) result.trace = decode_.trace();
  return result;
}

std::vector<float> Session::forced_logits(std::span<const int32_t> tokens, uint32_t prefilled) {
  model_.require_prompt(tokens);
  require(prefilled <= tokens.size(), "cannot prefill {} of {} tokens", prefilled, tokens.size());
  sequence_.truncate(0);
  prefill_.run(sequence_, tokens.first(prefilled));
  std::vector<float> result;
  for (const int32_t token : tokens.subspan(prefilled)) {
    const std::vector<float> logits = decode_.logits(std::array{Decode::Row{&sequence_, token}});
    result.insert(result.end(), logits.begin(), logits.end());
  }
  return result;
}

}  // namespace headrace::llm
