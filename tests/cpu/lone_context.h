// A context in which one handler runs by itself, with NaN in every byte that it has no right to rely on.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <vector>

#include "isa/cpu_handler.h"
#include "runtime/cpu/memory.h"

namespace headrace::cpu {

/// A dense matrix whose values bf16 holds exactly.
struct Values {
  uint32_t rows = 0, cols = 0;
  std::vector<float> data = std::vector<float>(size_t{rows} * cols);

  float& operator()(uint32_t row, uint32_t col) { return data[size_t{row} * cols + col]; }
  float operator()(uint32_t row, uint32_t col) const { return data[size_t{row} * cols + col]; }
};

inline Values random_values(uint32_t rows, uint32_t cols, std::mt19937& random, float bound = 2) {
  Values values{rows, cols};
  std::uniform_real_distribution<float> uniform(-bound, bound);
  for (float& value : values.data) value = from_bf16(to_bf16(uniform(random)));
  return values;
}

class LoneContext final : public Context {
 public:
  LoneContext() {
    poison(arena_.data(), arena_.bytes());
    poison(workspace_.data(), workspace_.bytes());
  }

  /// Each row is followed by a granule that is not the place's.
  Place place(DType dtype, uint32_t rows, uint32_t cols) {
    const uint32_t pitch = round_up(cols * bytes_of(dtype), kGranuleBytes) + kGranuleBytes;
    return {dtype, std::exchange(used_, used_ + rows * pitch), pitch};
  }

  Place scratch(uint32_t bytes) { return place(DType::kF32, 1, bytes / 4); }

  Place put(DType dtype, const Values& values) {
    const Place result = place(dtype, values.rows, values.cols);
    copy(values, 0, 0, at(result), {values.rows, values.cols});
    return result;
  }

  float get(Place place, uint32_t row, uint32_t col) const {
    const Matrix matrix = at(place);
    return place.dtype() == DType::kBf16 ? from_bf16(matrix.row<uint16_t>(row)[col])
                                         : matrix.row<float>(row)[col];
  }

  /// Queues the tile of `values` that starts at an element.
  void queue_tile(DType dtype, const Values& values, uint32_t row, uint32_t col, TileShape shape) {
    const size_t pitch = size_t{shape.cols} * bytes_of(dtype);
    const Allocation& slot = slots_.emplace_back(heap_, shape.rows * pitch);
    poison(slot.data(), slot.bytes());
    copy(values, row, col, tiles_.emplace_back(Matrix{slot.data(), pitch, dtype}), shape);
  }

  /// Says whether the handler ended having taken every tile.
  bool run(const Task& handler) const { return handler.await_ready() && tiles_.empty(); }

  std::array<int32_t, kRegisters> registers{};

  Matrix at(Place place) const override {
    return {arena_.data() + place.offset(), place.pitch(), place.dtype()};
  }
  int32_t reg(uint8_t index) const override { return registers.at(index); }
  float* workspace() const override { return reinterpret_cast<float*>(workspace_.data()); }
  const std::byte* upcoming_tile() const override { return tiles_.empty() ? nullptr : tiles_.front().data; }

 private:
  static void copy(const Values& from, uint32_t first_row, uint32_t first_col, Matrix to, TileShape most) {
    for (uint32_t row = 0; row < std::min(most.rows, from.rows - first_row); ++row) {
      for (uint32_t col = 0; col < std::min(most.cols, from.cols - first_col); ++col) {
        const float value = from(first_row + row, first_col + col);
        if (to.dtype == DType::kBf16) {
          to.row<uint16_t>(row)[col] = to_bf16(value);
        } else {
          to.row<float>(row)[col] = value;
        }
      }
    }
  }

  bool await_tile(std::coroutine_handle<> /*handler*/) override { return tiles_.empty(); }

  Matrix take_tile(TileShape /*shape*/, DType /*dtype*/) override {
    const Matrix tile = tiles_.front();
    tiles_.pop_front();
    return tile;
  }

  Heap heap_;
  Allocation arena_{heap_, 192 << 10};
  Allocation workspace_{heap_, kWorkspaceFloats * sizeof(float)};
  std::deque<Allocation> slots_;
  std::deque<Matrix> tiles_;
  uint32_t used_ = 0;
};

}  // namespace headrace::cpu
