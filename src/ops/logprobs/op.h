// The µop: the summary of a strip of one row of f32 logits, which is its `cols` tokens from `col` on, of
// `tokens` in all. The summaries of a row's strips together give its log-probabilities.
//
// The logits come as sample_tile(tokens) tiles: first the one of the whole row that holds the ranked token,
// if there is one, and then the strip's, r(passes) times over. out is f32 [1, kSummaryWords] and gets a
// Summary. token is i32 [1, 1], and settings is i32 [1, kLogprobsSettingsWords] and holds a LogprobsSettings.
#pragma once

#include <cstdint>

#include "isa/operator.h"
#include "ops/sample/op.h"

namespace headrace::ops {

constexpr uint32_t kMostLikeliest = 20;
constexpr uint32_t kLogprobsSettingsWords = 4;

struct LogprobsSettings {
  uint32_t passes = 0;     // 1 for a summary. With 0 no logit is read, and the summary is all zeros
  uint32_t likeliest = 0;  // how many tokens to list
  int32_t ranked = -1;     // the token whose rank is wanted, if any
  uint32_t unused = 0;

  HEADRACE_PORTABLE uint32_t listed() const {
    return likeliest < kMostLikeliest ? likeliest : kMostLikeliest;
  }
};
static_assert(sizeof(LogprobsSettings) == kLogprobsSettingsWords * 4);

/// Counts and token ids are floats too, which hold them exactly. Whatever is not asked for, or not in the
/// strip, is zero.
struct Summary {
  struct Entry {
    float logit = 0, token = 0;
  };

  float largest = 0;
  float sum = 0;  // of exp(logit - largest). If a logit is not finite it is NaN, and the rest means nothing
  float token_logit = 0;  // of the row's token
  float above = 0;        // how many logits exceed the ranked token's
  float unused[4] = {};
  Entry likeliest[kMostLikeliest];  // in order, with the lowest id first among equals
};

constexpr uint32_t kSummaryWords = sizeof(Summary) / 4;
constexpr uint32_t kLogprobsScratchBytes = kComputeWarps * (sizeof(Summary::Entry) * 32 + 16);

struct Logprobs {
  static constexpr Mnemonic kMnemonics[]{{.name = "logprobs"}};

  Place out, token, settings, scratch;
  uint32_t col = 0, cols = 0, tokens = 0;
  Register passes, first, last;  // [first, last) is the tile of the ranked token

  void fields(auto field) {
    HEADRACE_FIELDS(field, out, token, settings, scratch, col, cols, tokens, passes, first, last);
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;
};

/// logits f32 [rows, n], tokens i32 [rows, 1] and settings i32 [rows, kLogprobsSettingsWords] give the
/// summary of each `strip` tokens, side by side. `strip` is a multiple of kSampleTileCols.
Value logprobs(Graph& graph, Value logits, Value tokens, Value settings, uint32_t strip);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::Logprobs& uop, Context& context);
}
