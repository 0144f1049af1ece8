#pragma once

#include <span>

#include "isa/cpu_handler.h"
#include "ops/sample/rule.h"

namespace headrace::cpu {

/// The draw of `sample`, from logits that the host has.
int32_t draw_token(std::span<const float> logits, const ops::SampleSettings& settings, int32_t position);

}  // namespace headrace::cpu
