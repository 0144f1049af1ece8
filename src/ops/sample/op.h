// The µop: draws one token from a row of `cols` f32 logits, which arrives r(passes) times over as
// sample_tile(cols) tiles. settings is i32 [1, kSampleSettingsWords] and holds a SampleSettings;
// position and out are i32 [1, 1]. rule.h defines the draw.
#pragma once

#include "graph/graph.h"

namespace headrace::ops {

/// logits f32 [rows, n], settings i32 [rows, kSampleSettingsWords] and positions i32 [rows, 1] give
/// tokens i32 [rows, 1]. A row with a logit that is not finite gives kNoToken.
Value sample(Graph& graph, Value logits, Value settings, Value positions);

}  // namespace headrace::ops
