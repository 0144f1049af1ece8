// Products of pairs of bf16 in the tiles of Intel's AMX, which Highway does not cover.
#pragma once

#include <cstdint>

#include "ops/matmul/cpu_blocks.h"

namespace headrace::cpu::amx {

/// Two tiles of 16 rows.
constexpr uint32_t kSumsAtOnce = 32;

/// Whether the processor has the tiles, and Linux lets this process use them. The first call asks it to.
bool is_usable();

/// As cpu::add_products() for pairs. It reads the factors and the terms up to a multiple of 16 words.
void add_products(Column* sums, uint32_t count, Factors factors, const Column* terms, uint32_t term_count,
                  uint32_t rows, Lookahead& ahead);

}  // namespace headrace::cpu::amx
