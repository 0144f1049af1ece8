#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/elementwise/activation.h"
#include "ops/epilogue.h"
#include "ops/rope/gpu_rotation.cuh"

namespace headrace::ops {

/// Two neighbouring elements of a place, whose address is worked out at once.
class PairAt {
 public:
  __device__ __forceinline__ PairAt(const View& view, uint32_t row, uint32_t col)
      : own_{ptx::kept_shared(view.as<std::byte>(row) + col * (view.is_bf16 ? 2 : 4)), 0, view.is_bf16} {}

  __device__ float2 get() const { return own_.get2(0, 0); }
  __device__ int32_t integer() const { return *own_.as<int32_t>(); }
  __device__ void set(float2 values) const { own_.set2(0, 0, values); }

 private:
  View own_;
};

/// Where a thread puts two neighbouring results, and what their Epilogue makes of them. It can be made before
/// the operands have landed.
class ResultPair {
 public:
  template <class Context>
  __device__ __forceinline__ ResultPair(const Context& context, const Epilogue& epilogue, uint32_t row,
                                        uint32_t col)
      : kind_(epilogue.kind),
        activation_(static_cast<Activation>(epilogue.activation)),
        result_(context.view(epilogue.result), row, col),
        out_(context.view(epilogue.out), row, col),
        other_(context.view(epilogue.other), row, epilogue.kind == Epilogue::kRope ? 0 : col),
        frequency_(ptx::kept_shared(context.view(epilogue.frequencies).template as<float>() +
                                    ((epilogue.phase + col) & (epilogue.head - 1)) / 2)) {}

  /// Does what needs the operands, but not the results.
  __device__ __forceinline__ void prepare() {
    if (kind_ == Epilogue::kRope) {
      const Rotation rotation(other_.integer(), *frequency_, {});
      with_ = {rotation.cos, rotation.sin};
    } else if (kind_ != Epilogue::kNone) {
      with_ = other_.get();
    }
  }

  __device__ __forceinline__ void write(float2 values) const {
    result_.set(values);
    float2 last = kind_ == Epilogue::kRope
                      ? turned(values, with_.x, with_.y)
                      : float2{__fadd_rn(with_.x, values.x), __fadd_rn(with_.y, values.y)};
    if (kind_ == Epilogue::kSwiglu)
      last = {activate(activation_, with_.x, values.x), activate(activation_, with_.y, values.y)};
    if (kind_ != Epilogue::kNone) out_.set(last);
  }

 private:
  Epilogue::Kind kind_;
  Activation activation_;
  PairAt result_, out_, other_;
  const float* frequency_;
  float2 with_{};
};

}  // namespace headrace::ops
