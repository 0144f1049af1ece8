#include "ops/matmul/cpu_blocks.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "ops/matmul/cpu_amx.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu_blocks.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_weights.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

constexpr uint32_t kSumsAtOnce = 4, kVectors = kAccumulators / kSumsAtOnce;

#if HWY_TARGET == HWY_AVX3
// Intel's processors have vdpbf16ps too, but it does less in a cycle there than their FMAs.
Word native_word() {
  const bool has_pairs =
      amx::is_usable() || (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"));
  return has_pairs ? Word::kPair : Word::kFloat;
}

uint32_t native_sums(Word word) {
  return word == Word::kPair && amx::is_usable() ? amx::kSumsAtOnce : kSumsAtOnce;
}

// Highway has this only from version 1.1, and then on a target of its own.
template <Word kWord>
HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
  if constexpr (kWord == Word::kFloat) return hn::MulAdd(a, b, sum);
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}
#else
Word native_word() { return Word::kFloat; }
uint32_t native_sums(Word /*word*/) { return kSumsAtOnce; }

template <Word>
HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
  return hn::MulAdd(a, b, sum);
}
#endif

/// Of floats that are whole bf16.
HWY_INLINE Vector pairs_of(Vector even, Vector odd) {
  return hn::Or(hn::BitCast(kF32, hn::ShiftRight<16>(hn::BitCast(kU32, even))), odd);
}

/// As load() does, but for twice as many elements of bf16.
HWY_INLINE Vector load_pairs(const Matrix& matrix, uint32_t col, uint32_t end) {
  const auto* first = matrix.from(0, col).row<float>(0);
  if (HWY_LIKELY(end - col >= kStep)) return hn::LoadU(kF32, first);
  float tail[kLanes] = {};
  std::memcpy(tail, first, size_t{end - col} * sizeof(uint16_t));
  return hn::LoadU(kF32, tail);
}

template <class Atom>
void widen_atoms(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride, Word word) {
  for (uint32_t row = 0; row < rows; ++row, to += stride) {
    const auto* atoms = reinterpret_cast<const Atom*>(from.atom(row, 0));
    for (uint32_t col = 0; col < cols; col += kStep) {
      Step step = widen_step(atoms[col / kAtomCols], row % kAtomRows, col % kAtomCols);
      if constexpr (requires { Atom::kGroup; })  // it is quantised
        step = {even_of(bf16_bits(step.even)), even_of(bf16_bits(step.odd))};
      if (word == Word::kPair) {
        hn::StoreU(pairs_of(step.even, step.odd), kF32, to + col / 2);
      } else {
        hn::StoreInterleaved2(step.even, step.odd, kF32, to + col);
      }
    }
  }
}

void widen_each_row(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride, Word word) {
  const auto widen_packed = [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
    widen_atoms<Atom>(from, rows, cols, to, stride, word);
  };
  if (formats::AllAtoms::visit(from.encoding, widen_packed)) return;
  for (uint32_t row = 0; row < rows; ++row, to += stride) {
    const Matrix own = from.from(row, 0);
    if (word == Word::kPair) {
      for (uint32_t col = 0; col < cols; col += kStep)
        hn::StoreU(load_pairs(own, col, cols), kF32, to + col / 2);
    } else {
      for (uint32_t col = 0; col < cols; col += kLanes) hn::StoreU(load(own, col, cols), kF32, to + col);
    }
  }
}

/// Of a square. Each round moves the lowest bit of the lane's number to the top of the vector's.
template <class Tag>
HWY_INLINE void transpose(Tag tag, Vector (&square)[kLanes]) {
  if constexpr (hn::MaxLanes(Tag()) > 1) {
    HWY_UNROLL(4)
    for (uint32_t round = 1; round < kLanes; round *= 2) {
      Vector next[kLanes];
      HWY_UNROLL(8)
      for (uint32_t i = 0; i < kLanes / 2; ++i) {
        next[i] = ConcatEven(tag, square[2 * i + 1], square[2 * i]);
        next[kLanes / 2 + i] = ConcatOdd(tag, square[2 * i + 1], square[2 * i]);
      }
      HWY_UNROLL(16)
      for (uint32_t i = 0; i < kLanes; ++i) square[i] = next[i];
    }
  }
}

void widen_each_column(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride,
                       Word word) {
  const uint32_t words = round_up(words_in(rows, word), 16U);
  for (uint32_t first = 0; first < words; first += kLanes) {
    for (uint32_t col = 0; col < cols; col += kLanes) {
      const auto at = [&](uint32_t row) HWY_ATTR {
        return row < rows ? load(from.from(row, 0), col, cols) : hn::Zero(kF32);
      };
      Vector square[kLanes];
      for (uint32_t i = first; i < first + kLanes; ++i)
        square[i - first] = word == Word::kPair ? pairs_of(at(2 * i), at(2 * i + 1)) : at(i);
      transpose(kF32, square);
      for (uint32_t i = 0; i < kLanes; ++i) hn::StoreU(square[i], kF32, to + (col + i) * stride + first);
    }
  }
}

template <Word kWord>
void rows_to_words(const Matrix& from, uint32_t rows, uint32_t cols, Column* to) {
  constexpr uint32_t kCols = kWord == Word::kPair ? 2 : 1;  // of a word
  for (uint32_t row = 0; row < rows; row += kLanes) {
    for (uint32_t col = 0; col < round_up(cols, 16 * kCols); col += kLanes * kCols) {
      Vector square[kLanes];
      HWY_UNROLL(16)
      for (uint32_t i = 0; i < kLanes; ++i) {
        const Matrix own = from.from(std::min(row + i, rows - 1), 0);
        square[i] = hn::Zero(kF32);
        if (col < cols) square[i] = kWord == Word::kPair ? load_pairs(own, col, cols) : load(own, col, cols);
      }
      transpose(kF32, square);
      HWY_UNROLL(16)
      for (uint32_t i = 0; i < kLanes; ++i) hn::Store(square[i], kF32, &to[col / kCols + i].rows[row]);
    }
  }
}

void rows_to_columns(const Matrix& from, uint32_t rows, uint32_t cols, Column* to, Word word) {
  (word == Word::kPair ? rows_to_words<Word::kPair> : rows_to_words<Word::kFloat>)(from, rows, cols, to);
}

void columns_to_rows(const Column* from, uint32_t rows, uint32_t cols, const Matrix& to) {
  for (uint32_t row = 0; row < rows; row += kLanes) {
    for (uint32_t col = 0; col < cols; col += kLanes) {
      Vector square[kLanes];
      for (uint32_t i = 0; i < kLanes; ++i) square[i] = hn::Load(kF32, &from[col + i].rows[row]);
      transpose(kF32, square);
      for (uint32_t i = 0; i < std::min(kLanes, rows - row); ++i)
        store(square[i], to.from(row + i, 0), col, cols);
    }
  }
}

/// For kSumsAtOnce sums, and kVectors vectors of each from `row` on, which stay in registers.
template <Word kWord>
HWY_INLINE void add_in_registers(Column* sums, Factors factors, const Column* terms, uint32_t term_count,
                                 size_t row) {
  const auto sum_at = [&](size_t i) { return &sums[i / kVectors].rows[row + i % kVectors * kLanes]; };
  Vector partials[kAccumulators];
  HWY_UNROLL(16)
  for (uint32_t i = 0; i < kAccumulators; ++i) partials[i] = hn::Load(kF32, sum_at(i));
  HWY_UNROLL(2)
  for (size_t j = 0; j < term_count; ++j) {
    HWY_UNROLL(16)
    for (size_t i = 0; i < kAccumulators; ++i) {
      float factor = 0;
      std::memcpy(&factor, factors.row(i / kVectors) + j * sizeof factor, sizeof factor);
      const Vector term = hn::Load(kF32, terms[j].rows + row + i % kVectors * kLanes);
      partials[i] = multiply_add<kWord>(hn::Set(kF32, factor), term, partials[i]);
    }
  }
  HWY_UNROLL(16)
  for (uint32_t i = 0; i < kAccumulators; ++i) hn::Store(partials[i], kF32, sum_at(i));
}

template <Word kWord>
void add_in_vectors(Column* sums, uint32_t count, Factors factors, const Column* terms, uint32_t term_count,
                    uint32_t rows, Lookahead& ahead) {
  for (uint32_t i = 0; i < count; i += kSumsAtOnce, factors.data = factors.row(kSumsAtOnce)) {
    for (size_t at = 0; at < term_count * sizeof(float); at += kCacheLineBytes) {
      for (uint32_t next = kSumsAtOnce; next < 2 * kSumsAtOnce; ++next)
        __builtin_prefetch(factors.row(next) + at);
    }
    // With more rows, those prefetches are early enough, and the next step's only get in their way.
    if (rows <= kPanelRows / 2) ahead.weights.prefetch(kSumsAtOnce);
    ahead.x.prefetch(kSumsAtOnce);
    for (size_t row = 0; row < rows; row += kVectors * kLanes)
      add_in_registers<kWord>(sums + i, factors, terms, term_count, row);
  }
}

void add_all_products(Column* sums, uint32_t count, const Factors& factors, const Column* terms,
                      uint32_t term_count, uint32_t rows, Lookahead& ahead) {
#if HWY_TARGET == HWY_AVX3
  if (factors.word == Word::kPair) {
    const auto add = amx::is_usable() ? amx::add_products : add_in_vectors<Word::kPair>;
    return add(sums, count, factors, terms, term_count, rows, ahead);
  }
#endif
  add_in_vectors<Word::kFloat>(sums, count, factors, terms, term_count, rows, ahead);
}

void activate_all(ops::Activation activation, Column* gates, const Column* ups, uint32_t rows,
                  uint32_t cols) {
  for (uint32_t col = 0; col < cols; ++col) {
    for (uint32_t row = 0; row < rows; row += kLanes) {
      float* const gate = &gates[col].rows[row];
      hn::Store(activate(activation, hn::Load(kF32, gate), hn::Load(kF32, &ups[col].rows[row])), kF32, gate);
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(native_word);
HWY_EXPORT(native_sums);
HWY_EXPORT(widen_each_row);
HWY_EXPORT(widen_each_column);
HWY_EXPORT(rows_to_columns);
HWY_EXPORT(columns_to_rows);
HWY_EXPORT(add_all_products);
HWY_EXPORT(activate_all);

Word fastest_word() { return HWY_DYNAMIC_DISPATCH(native_word)(); }

uint32_t sums_at_once(Word word) { return HWY_DYNAMIC_DISPATCH(native_sums)(word); }

void widen_block(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride, Word word) {
  HWY_DYNAMIC_DISPATCH(widen_each_row)(from, rows, cols, to, stride, word);
}

void widen_transposed(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride, Word word) {
  HWY_DYNAMIC_DISPATCH(widen_each_column)(from, rows, cols, to, stride, word);
}

void to_columns(const Matrix& from, uint32_t rows, uint32_t cols, Column* to, Word word) {
  HWY_DYNAMIC_DISPATCH(rows_to_columns)(from, rows, cols, to, word);
}

void from_columns(const Column* from, uint32_t rows, uint32_t cols, const Matrix& to) {
  HWY_DYNAMIC_DISPATCH(columns_to_rows)(from, rows, cols, to);
}

void add_products(Column* sums, uint32_t count, Factors factors, const Column* terms, uint32_t term_count,
                  uint32_t rows, Lookahead* ahead) {
  Lookahead none;
  HWY_DYNAMIC_DISPATCH(add_all_products)(sums, count, factors, terms, term_count, rows,
                                         ahead != nullptr ? *ahead : none);
}

void activate_columns(ops::Activation activation, Column* gates, const Column* ups, uint32_t rows,
                      uint32_t cols) {
  HWY_DYNAMIC_DISPATCH(activate_all)(activation, gates, ups, rows, cols);
}

}  // namespace headrace::cpu
#endif
