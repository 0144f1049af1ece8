// The one description of a request's settings. Their ranges, their defaults in generation_config.json, the
// command line's flags, Python's keywords and the server's fields are all derived from it.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>

#include "headrace/llm.h"

namespace headrace::llm {

struct Setting {
  const char* name;
  const char* key;  // in generation_config.json; null if that file cannot set it
  const char* help;
  double least = 0, most = 0;  // of a number, or of each bias
};

/// Calls `visit(setting, pointer to its member of GenerateOptions)` for each.
template <class Visit>
void for_each_setting(Visit visit) {
  using O = GenerateOptions;
  constexpr double kMost = INT32_MAX;
  visit({"max_tokens", "max_new_tokens", "the most tokens in an answer", 0, kMost}, &O::max_tokens);
  visit({"min_tokens", "min_new_tokens", "tokens before an answer may stop", 0, kMost}, &O::min_tokens);
  visit({"temperature", "temperature", "0 is greedy", 0, 1e6}, &O::temperature);
  visit({"top_k", "top_k", "keep the k likeliest tokens; 0 is off", 0, kMost}, &O::top_k);
  visit({"top_p", "top_p", "keep the likeliest tokens up to this sum; 1 is off", 0, 1}, &O::top_p);
  visit({"min_p", "min_p", "keep tokens this likely, beside the likeliest; 0 is off", 0, 1}, &O::min_p);
  visit({"seed", nullptr, "repeats a draw", 0, std::numeric_limits<double>::infinity()}, &O::seed);
  visit({"repetition_penalty", "repetition_penalty", "on tokens of the prompt and the output; 1 is off", 0.01,
         100},
        &O::repetition_penalty);
  visit({"presence_penalty", "presence_penalty", "on each token of the output, once", -2, 2},
        &O::presence_penalty);
  visit({"frequency_penalty", "frequency_penalty", "on each token of the output, each time", -2, 2},
        &O::frequency_penalty);
  visit({"logit_bias", nullptr, "added to the logits of these token ids", -100, 100}, &O::logit_bias);
  visit({"suppress_tokens", "suppress_tokens", "token ids that are never drawn"}, &O::suppress_tokens);
  visit({"begin_suppress_tokens", "begin_suppress_tokens", "token ids that are never drawn first"},
        &O::begin_suppress_tokens);
  visit({"stop_token_ids", "stop_token_ids", "token ids that end an answer"}, &O::stop_token_ids);
  visit({"ignore_eos", nullptr, "go on past end tokens"}, &O::ignore_eos);
  visit({"logprobs", nullptr, "report each token's log-probability, and those of this many likeliest", 0, 20},
        &O::logprobs);
  visit({"prompt_logprobs", nullptr, "likewise for the tokens of the prompt", 0, 20}, &O::prompt_logprobs);
}

/// Options that have been checked, and completed from the checkpoint's. The choices of a request share them.
using Settings = std::shared_ptr<const GenerateOptions>;

}  // namespace headrace::llm
