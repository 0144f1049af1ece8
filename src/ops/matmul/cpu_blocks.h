// Products of blocks, summed in float32: the inner loop of the GEMMs and of attention_rows. A panel's rows
// lie across the lanes of the vectors, so the sums are the transpose of the result.
#pragma once

#include <cstdint>

#include "isa/cpu_handler.h"
#include "ops/elementwise/activation.h"
#include "ops/matmul/cpu_lookahead.h"

namespace headrace::cpu {

/// What each word of an operand holds: a float, or two bf16 that are neighbours along k.
enum class Word : uint8_t { kFloat, kPair };

constexpr uint32_t words_in(uint32_t elements, Word word) {
  return word == Word::kPair ? ceil_div(elements, 2U) : elements;
}

/// kPair if this processor multiplies pairs of bf16, and does so faster than floats.
Word fastest_word();

/// A word for each row of a panel.
struct alignas(64) Column {
  float rows[kPanelRows];
};

/// How many sums add_products() takes at a time. It is a power of two, from 4 to 32.
uint32_t sums_at_once(Word word);

/// A row of words for each sum.
struct Factors {
  const void* data = nullptr;
  size_t pitch = 0;
  Word word = Word::kFloat;  // of the terms too

  const std::byte* row(size_t index) const { return static_cast<const std::byte*>(data) + index * pitch; }
};

/// Into rows that are `stride` words apart, each filled up to a multiple of 16 words, or if `from` is packed
/// of 32 elements. Only bf16, or what widens to it, goes into pairs.
void widen_block(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride,
                 Word word = Word::kFloat);

/// Likewise into the transpose of what is not packed. It writes up to a multiple of 16 rows.
void widen_transposed(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride, Word word);

/// For at most a line of columns. It fills up to a multiple of 16 Columns.
void to_columns(const Matrix& from, uint32_t rows, uint32_t cols, Column* to, Word word = Word::kFloat);
/// It reads up to a multiple of 16 Columns.
void from_columns(const Column* from, uint32_t rows, uint32_t cols, const Matrix& to);

/// sums[i] += factors[i][j] * terms[j], in a fixed order, for at least the first `rows` rows. `count` is
/// rounded up to a multiple of sums_at_once(). Pairs must be zeros from `term_count` up to a multiple of 16.
/// For each sum it may prefetch a row of each tile `ahead`.
void add_products(Column* sums, uint32_t count, Factors factors, const Column* terms, uint32_t term_count,
                  uint32_t rows, Lookahead* ahead = nullptr);

/// Replaces each gate by the activation of it and its partner.
void activate_columns(ops::Activation activation, Column* gates, const Column* ups, uint32_t rows,
                      uint32_t cols);

/// Adds each of a row's first `cols` elements to its column of sums.
inline void add_bias(const Matrix& bias, uint32_t rows, uint32_t cols, Column* sums) {
  for (uint32_t col = 0; col < cols; ++col) {
    for (uint32_t row = 0; row < rows; ++row) sums[col].rows[row] += bias.get(col);
  }
}

}  // namespace headrace::cpu
