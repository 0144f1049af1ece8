// The µop: logits processing for the `cols` f32 logits of one row from token `col` on.
//
// If the row is masked, a token whose bit in `mask` is clear gets kMasked. Then the row's two lists of edits
// are applied, the shared one first. Each is a range of one table, which has kEditsPerTile edits in a row and
// arrives as the tiles that hold the range. No token may occur twice in a list. A logit that is not finite
// stays so.
//
// out and logits are f32 [1, cols], mask is i32 [1, mask_words(cols)], and settings is i32 [1,
// kProcessSettingsWords] and holds a ProcessSettings.
#pragma once

#include <cmath>
#include <cstdint>

#include "isa/operator.h"

namespace headrace::ops {

/// Both values lose every draw, and stay finite at the least temperature. If a mask allows only suppressed
/// tokens, as at the end of a schema that is shorter than min_tokens, the mask decides.
constexpr float kSuppressed = -1e29F, kMasked = -1e30F;

/// A change to one token's logit.
struct Edit {
  static constexpr uint32_t kRepeated = 1U << 31;

  uint32_t key = 0;  // the token, plus kRepeated if the repetition penalty applies to it
  float addend = 0;  // comes after that penalty; -INFINITY suppresses the token

  HEADRACE_PORTABLE uint32_t token() const { return key & ~kRepeated; }

  /// A logit that is masked, suppressed or not finite stays as it is.
  HEADRACE_PORTABLE float applied_to(float logit, float repetition_penalty) const {
    const float penalty = (key & kRepeated) != 0 ? repetition_penalty : 1;
    const float penalised = logit > 0 ? logit / penalty : logit * penalty;
    return fabsf(logit) < -kSuppressed ? fmaxf(penalised + addend, kSuppressed) : logit;
  }
};

constexpr uint32_t kEditsPerTile = 512;
constexpr uint32_t kEditTileCols = kEditsPerTile * sizeof(Edit) / 4;

/// The edits numbered [begin, end) of the table.
struct EditList {
  int32_t begin = 0, end = 0;

  HEADRACE_PORTABLE bool has(uint32_t number) const {
    return static_cast<int32_t>(number) >= begin && static_cast<int32_t>(number) < end;
  }
};

constexpr uint32_t kProcessSettingsWords = 8;

struct ProcessSettings {
  EditList shared, own;  // several rows may have one list, as the choices of a request do
  float repetition_penalty = 1;
  uint32_t is_masked = 0;
  uint64_t unused = 0;
};
static_assert(sizeof(ProcessSettings) == kProcessSettingsWords * 4);

/// Bit i % 32 of word i / 32 stands for token i.
HEADRACE_PORTABLE constexpr uint32_t mask_words(uint32_t tokens) { return ceil_div(tokens, 32U); }

/// Adding `logit - logit` keeps the result from being finite if the logit is not.
HEADRACE_PORTABLE float masked(float logit, bool is_allowed) {
  return is_allowed ? logit : kMasked + (logit - logit);  // NOLINT(misc-redundant-expression)
}

struct ProcessLogits {
  static constexpr Mnemonic kMnemonics[]{{.name = "process_logits", .works_in_place = true}};
  static constexpr uint32_t kGrain = kGranuleBytes * 8;  // the tokens of a granule of the mask

  Place out, logits, mask, settings;
  uint32_t col = 0, cols = 0;
  uint32_t tiles = 0;  // of the whole table
  Register shared_first, shared_last, own_first, own_last;

  void fields(auto field) {
    HEADRACE_FIELDS(field, out, logits, mask, settings, col, cols, tiles, shared_first, shared_last,
                    own_first, own_last);
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;
};

/// logits f32 [rows, n], masks i32 [rows, mask_words(n)], settings i32 [rows, kProcessSettingsWords] and
/// edits i32 [tiles, kEditTileCols] give f32 [rows, n].
Value process_logits(Graph& graph, Value logits, Value masks, Value settings, Value edits);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::ProcessLogits& uop, Context& context);
}
