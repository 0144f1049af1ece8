#include <algorithm>
#include <cmath>
#include <span>

#include "isa/address.h"
#include "ops/logprobs/op.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/logprobs/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

/// The sum of exp(logit - largest), or NaN if a logit is not finite.
float sum_of_exponentials(const float* logits, uint32_t count, float largest) {
  Vector sums = hn::Zero(kF32);
  uint32_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector values = hn::LoadU(kF32, logits + i);
    sums = hn::Add(sums, hn::Add(exp(hn::Sub(values, hn::Set(kF32, largest))), hn::Sub(values, values)));
  }
  float sum = sum_of(sums);
  for (; i < count; ++i) sum += std::isfinite(logits[i]) ? std::exp(logits[i] - largest) : NAN;
  return sum;
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(sum_of_exponentials);

namespace {

/// The summary of the logits so far.
class Summariser {
 public:
  Summariser(uint32_t token, uint32_t wanted, float ranked_logit)
      : token_(token), wanted_(wanted), ranked_logit_(ranked_logit) {}

  /// Takes the logits of the tokens from `first` on.
  void take(std::span<const float> logits, uint32_t first) {
    float largest = is_empty_ ? logits[0] : summary_.largest;
    uint32_t above = 0;
    for (uint32_t i = 0; i < logits.size(); ++i) {
      largest = std::max(largest, logits[i]);
      above += logits[i] > ranked_logit_ ? 1 : 0;
      if (wanted_ != 0 && logits[i] > least_listed_) list(logits[i], first + i);
    }
    if (!is_empty_) summary_.sum *= std::exp(summary_.largest - largest);
    summary_.sum += HWY_DYNAMIC_DISPATCH(sum_of_exponentials)(logits.data(), logits.size(), largest);
    summary_.largest = largest;
    summary_.above += static_cast<float>(above);
    if (token_ - first < logits.size()) summary_.token_logit = logits[token_ - first];
    is_empty_ = false;
  }

  const ops::Summary& summary() const { return summary_; }

 private:
  /// Tokens come in order, so a new one goes behind its equals.
  void list(float logit, uint32_t token) {
    listed_ = std::min(listed_ + 1, wanted_);
    uint32_t at = listed_ - 1;
    for (; at > 0 && summary_.likeliest[at - 1].logit < logit; --at)
      summary_.likeliest[at] = summary_.likeliest[at - 1];
    summary_.likeliest[at] = {logit, static_cast<float>(token)};
    if (listed_ == wanted_) least_listed_ = summary_.likeliest[listed_ - 1].logit;
  }

  uint32_t token_, wanted_, listed_ = 0;
  float ranked_logit_;
  float least_listed_ = -INFINITY;  // once the list is full
  bool is_empty_ = true;
  ops::Summary summary_;
};

}  // namespace

Task run(const ops::Logprobs& uop, Context& context) {
  const auto settings = *context.at(uop.settings).row<const ops::LogprobsSettings>(0);
  const TileShape shape = ops::sample_tile(uop.tokens);

  float ranked_logit = INFINITY;
  const PageRange tiles =
      tiles_between(context.reg(uop.first), context.reg(uop.last), ceil_div(uop.tokens, shape.cols));
  for (uint32_t done = 0; done < tiles.count; ++done) {
    const Matrix tile = co_await context.next_tile(shape, DType::kF32);
    const auto ranked = static_cast<uint32_t>(settings.ranked);
    if (ranked < uop.tokens) ranked_logit = tile.row<float>(0)[ranked % shape.cols];
  }

  ops::Summary summary;
  for (int32_t pass = 0; pass < context.reg(uop.passes); ++pass) {
    Summariser strip(*context.at(uop.token).row<uint32_t>(0), settings.listed(), ranked_logit);
    for (uint32_t done = 0; done < uop.cols; done += shape.cols) {
      const Matrix tile = co_await context.next_tile(shape, DType::kF32);
      strip.take({tile.row<float>(0), std::min(shape.cols, uop.cols - done)}, uop.col + done);
    }
    summary = strip.summary();
  }
  *context.at(uop.out).row<ops::Summary>(0) = summary;
}

}  // namespace headrace::cpu
#endif
