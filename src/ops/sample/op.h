// The µop: draws one token from a row of `cols` f32 logits, which arrives r(passes) times over as
// sample_tile(cols) tiles. settings is i32 [1, kSampleSettingsWords] and holds a SampleSettings;
// position and out are i32 [1, 1]. rule.h defines the draw.
#pragma once

#include "isa/operator.h"

namespace headrace::ops {

constexpr uint32_t kSampleTileCols = kTileBytes / 4;
constexpr uint32_t kSampleSettingsWords = 8;
constexpr uint32_t kSampleScratchBytes = 16 * 1024 + 256;  // a histogram, and a few words from each warp

HEADRACE_PORTABLE constexpr TileShape sample_tile(uint32_t cols) {
  return {1, cols < kSampleTileCols ? round_up(cols, kLineBytes / 4) : kSampleTileCols};
}

struct Sample {
  static constexpr Mnemonic kMnemonics[]{{.name = "sample"}};

  Place out, settings, position, scratch;
  uint32_t cols = 0;
  Register passes;

  void fields(auto field) { HEADRACE_FIELDS(field, out, settings, position, scratch, cols, passes); }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;
};

/// logits f32 [rows, n], settings i32 [rows, kSampleSettingsWords] and positions i32 [rows, 1] give
/// tokens i32 [rows, 1]. A row with a logit that is not finite gives kNoToken, unless its settings are
/// no_draw().
Value sample(Graph& graph, Value logits, Value settings, Value positions);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::Sample& uop, Context& context);
}
