// One step of linear attention. Each head has a state S [keys, values], and
//
//   S' = decay * S + kᵀ v        o = q S'
//
// A row of `state` and of the result is one head: S by rows, and then o. So the result is the next state.
#pragma once

#include <headrace/operator.h>

namespace example {

using namespace headrace;  // NOLINT(google-global-names-in-headers)

struct LinearAttention {
  static constexpr auto kName = "linear_attention";
  static constexpr std::array kInputs{"state", "q", "k", "v"};

  float decay = 1;
  uint16_t keys = 0, values = 0;

  void fields(auto field) {
    field("decay", decay);
    field("keys", keys);
    field("values", values);
  }

  Shape infer(op::Shapes in, DType /*result*/) {
    const Shape state = in[0], q = in[1], k = in[2], v = in[3];
    op::expect(q.cols % 8 == 0 && q.cols <= 512 && k.cols == q.cols, "`q` and `k` to be 8, 16, ... 512 wide");
    op::expect(v.cols % 16 == 0 && v.cols <= 512, "`v` to be 16, 32, ... 512 wide");
    op::expect(k.rows == q.rows && v.rows == q.rows, "a row of `q`, `k` and `v` for each head");
    keys = q.cols;
    values = v.cols;
    op::expect(state == Shape{DType::kF32, q.rows, size() + values},
               "`state` to be f32 [heads, (keys + 1) * values]");
    return state;
  }

  static op::Tilings tilings() { return {{.rows = 1, .cols = op::kWhole, .heavy = true}}; }

  // S is streamed, in tiles of whole eights of its rows. So it arrives while earlier heads are stored.
  HEADRACE_PORTABLE op::Footprint footprint(Region piece) const {
    const Region state{piece.row, piece.rows, 0, size()};
    const Region q{piece.row, piece.rows, 0, keys}, v{piece.row, piece.rows, 0, values};
    const uint32_t most = 512U / values * 8 * values;
    return {{{state, {1, size() < most ? size() : most}}, {q}, {q}, {v}}, 8U * values};
  }

  void reference(op::Matrices in, Matrix out) const {
    for (uint32_t head = 0; head < out.rows; ++head) {
      for (uint32_t j = 0; j < values; ++j) {
        double sum = 0;
        for (uint32_t i = 0; i < keys; ++i) {
          out(head, i * values + j) = decay * in[0](head, i * values + j) + in[2](head, i) * in[3](head, j);
          sum += double{in[1](head, i)} * out(head, i * values + j);
        }
        out(head, size() + j) = static_cast<float>(sum);
      }
    }
  }

  void run(op::Cpu& on, const op::CpuTile& tile) const {
    const uint32_t head = tile.region.row - on.piece.row, first = tile.region.col / values;
    float *const state = on.out().as<float>(head), *const o = state + size();
    for (uint32_t i = first; i < first + tile.region.cols / values; ++i) {
      const float q = on.in(1).get(head, i), k = on.in(2).get(head, i);
      for (uint32_t j = 0; j < values; ++j) {
        state[i * values + j] = decay * tile.get(0, (i - first) * values + j) + k * on.in(3).get(head, j);
        o[j] = (i == 0 ? 0 : o[j]) + q * state[i * values + j];
      }
    }
  }

#ifdef __CUDACC__
  // A warp has 16 columns to itself, so it waits for no other. Its lanes take 8 rows of those at a time,
  // and keep their parts of o in the scratch until the head's last tile.
  HEADRACE_HANDLER void run(op::Gpu auto& on, const auto& tile) const {
    const uint32_t head = tile.region.row - on.piece.row, first = tile.region.col / values;
    for (uint32_t left = 16 * on.warp(); left < values; left += 16 * on.kWarps) {
      const uint32_t j = left + on.lane() % 4 * 4;
      const float4 v = on.in(3).get4(head, j);
      float4& kept = reinterpret_cast<float4*>(on.scratch())[2 * left + on.lane()];
      float4 o = first == 0 ? float4{} : kept;
      for (uint32_t top = 0; top * values < tile.region.cols; top += 8) {
        const uint32_t i = top + on.lane() / 4;
        const float q = on.in(1).get(head, first + i), k = on.in(2).get(head, first + i);
        float4 s = tile.get4(0, i * values + j);
        s = {decay * s.x + k * v.x, decay * s.y + k * v.y, decay * s.z + k * v.z, decay * s.w + k * v.w};
        o = {o.x + q * s.x, o.y + q * s.y, o.z + q * s.z, o.w + q * s.w};
        on.out().set4(head, (first + i) * values + j, s);
      }
      kept = o;
      if (tile.region.col + tile.region.cols < size()) continue;
      const auto sum = [&](float own) {
        return on.template across_lanes<4>(own, [](float a, float b) { return a + b; });
      };
      o = {sum(o.x), sum(o.y), sum(o.z), sum(o.w)};
      if (on.lane() < 4) on.out().set4(head, size() + j, o);
    }
  }
#endif

  HEADRACE_PORTABLE uint32_t size() const { return keys * values; }
};

}  // namespace example
