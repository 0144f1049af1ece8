#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <span>

#include "isa/cpu_handler.h"
#include "ops/sample/rule.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sample/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

/// The largest of the logits, or NaN if any of them is not finite.
float largest_finite(const float* logits, uint32_t count) {
  Vector largest = hn::Set(kF32, logits[0]);
  Vector zero = hn::Zero(kF32);  // until it meets an infinity or a NaN
  uint32_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector values = hn::LoadU(kF32, logits + i);
    largest = hn::Max(largest, values);
    zero = hn::Add(zero, hn::Sub(values, values));
  }
  for (; i < count; ++i) {
    const Vector values = hn::Set(kF32, logits[i]);
    largest = hn::Max(largest, values);
    zero = hn::Add(zero, hn::Sub(values, values));
  }
  return largest_of(largest) + sum_of(zero);
}

/// As ops::depth_of for each logit, whose fminf and fmaxf are calls on a CPU.
void find_depths(const float* logits, uint32_t count, float largest, float inverse_temperature,
                 int32_t* depths) {
  const hn::RebindToSigned<decltype(kF32)> integers;
  const Vector deepest = hn::Set(kF32, ops::kDeepest);
  uint32_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vector below = hn::Sub(hn::Set(kF32, largest), hn::LoadU(kF32, logits + i));
    const Vector scaled =
        hn::Mul(hn::Mul(below, hn::Set(kF32, inverse_temperature)), hn::Set(kF32, ops::kDepthsPerNat));
    const Vector depth = hn::ZeroIfNegative(hn::IfThenElse(hn::Lt(scaled, deepest), scaled, deepest));
    hn::StoreU(hn::ConvertTo(integers, depth), integers, depths + i);
  }
  for (; i < count; ++i)
    depths[i] = static_cast<int32_t>(ops::depth_of(logits[i], largest, inverse_temperature));
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(largest_finite);
HWY_EXPORT(find_depths);

namespace {

using ops::SamplePass;

constexpr float kLowest = -std::numeric_limits<float>::infinity();

/// The state of one draw, from pass to pass.
class Sampler {
 public:
  Sampler(const ops::SampleSettings& settings, int32_t position, uint64_t* bins)
      : settings_(settings),
        inverse_temperature_(1 / settings.temperature),
        noise_key_(ops::noise_key(settings.seed, position)),
        bins_(bins, ops::kSampleBins) {}

  void begin(SamplePass pass) {
    pass_ = pass;
    if (pass == SamplePass::kDraw) deepest_ = std::min(deepest_, settings_.deepest_by_min_p());
    if (fills_bins()) std::ranges::fill(bins_, 0);
  }

  /// Takes a tile of logits, of the tokens from `first` on.
  void take(std::span<const float> logits, uint32_t first) {
    if (fills_bins()) {
      int32_t depths[ops::kSampleTileCols];
      HWY_DYNAMIC_DISPATCH(find_depths)(logits.data(), logits.size(), largest_, inverse_temperature_, depths);
      for (const int32_t own : std::span(depths, logits.size())) count(own);
      return;
    }
    const float largest = HWY_DYNAMIC_DISPATCH(largest_finite)(logits.data(), logits.size());
    finite_ = finite_ && !std::isnan(largest);
    if (!finite_) return;
    if (pass_ == SamplePass::kLargest) {
      largest_ = std::max(largest_, largest);
    } else if (pass_ == SamplePass::kShortlist) {
      if (depth(largest) <= deepest_) shortlist(logits, first);
    } else if (settings_.temperature == 0) {
      if (largest <= best_.score) return;
      best_ = {largest, static_cast<int32_t>(first + (std::ranges::find(logits, largest) - logits.begin()))};
    } else {
      draw(logits, first);
    }
  }

  /// After a histogram, finds the bin in which the running sum of weights reaches the goal.
  void end() {
    if (pass_ == SamplePass::kShortlist) draw_from_shortlist();
    if (!fills_bins()) return;
    if (pass_ == SamplePass::kCountCoarse) goal_ = settings_.top_k;
    if (pass_ == SamplePass::kMassCoarse) {
      goal_ = ops::mass_goal(std::reduce(bins_.begin(), bins_.end()), settings_.top_p);
    }
    uint32_t bin = 0;
    for (; bin + 1 < bins_.size() && bins_[bin] < goal_; ++bin) goal_ -= bins_[bin];
    if (is_coarse()) {
      coarse_bin_ = bin;
    } else {
      deepest_ = std::min(deepest_, coarse_bin_ << ops::kSampleBinBits | bin);
    }
  }

  int32_t token() const { return finite_ ? best_.token : ops::kNoToken; }

 private:
  bool fills_bins() const { return pass_ >= SamplePass::kCountCoarse && pass_ <= SamplePass::kMassFine; }
  bool is_coarse() const { return pass_ == SamplePass::kCountCoarse || pass_ == SamplePass::kMassCoarse; }
  bool is_by_mass() const { return pass_ == SamplePass::kMassCoarse || pass_ == SamplePass::kMassFine; }
  uint32_t depth(float logit) const { return ops::depth_of(logit, largest_, inverse_temperature_); }

  void count(uint32_t depth) {
    const uint32_t upper = depth >> ops::kSampleBinBits;
    if ((!is_coarse() && upper != coarse_bin_) || depth > deepest_) return;
    bins_[is_coarse() ? upper : depth % ops::kSampleBins] += is_by_mass() ? ops::mass_at(depth) : 1;
  }

  void draw(std::span<const float> logits, uint32_t first) {
    constexpr float kLoudest = 23;  // above all noise, whose least `tail` is 2^-33
    for (uint32_t i = 0; i < logits.size(); ++i) {
      const float scaled = logits[i] * inverse_temperature_;
      if (scaled + kLoudest < best_.score || scaled + ops::noise_bound(noise_key_, first + i) < best_.score)
        continue;
      if (deepest_ == ops::kDeepest || depth(logits[i]) <= deepest_) best_.take(scored(first + i, logits[i]));
    }
  }

  ops::Candidate scored(uint32_t token, float logit) const {
    return {logit * inverse_temperature_ + ops::gumbel_noise(noise_key_, token), static_cast<int32_t>(token)};
  }

  void shortlist(std::span<const float> logits, uint32_t first) {
    for (uint32_t i = 0; i < logits.size(); ++i) {
      const uint32_t own = depth(logits[i]);
      if (own > deepest_ || own == ops::kDeepest) continue;
      ties_.try_emplace(own, ops::Tie{.depth = own})
          .first->second.take({own, 1, scored(first + i, logits[i])});
      if (ties_.size() <= top_k()) continue;
      ties_.erase(std::prev(ties_.end()));
      deepest_ = ties_.rbegin()->first;
    }
  }

  void draw_from_shortlist() {
    uint64_t count = 0, total = 0, before = 0;
    auto end = ties_.begin();
    for (; end != ties_.end() && count < top_k(); ++end) {
      count += end->second.count;
      total += end->second.mass();
    }
    for (auto tie = ties_.begin(); tie != end && before < ops::mass_goal(total, settings_.top_p); ++tie) {
      if (tie->first <= settings_.deepest_by_min_p()) best_.take(tie->second.best);
      before += tie->second.mass();
    }
  }

  uint32_t top_k() const { return std::min(settings_.top_k, ops::kLongestShortlist); }

  ops::SampleSettings settings_;
  float inverse_temperature_;
  uint64_t noise_key_;
  std::span<uint64_t> bins_;

  SamplePass pass_ = SamplePass::kDraw;
  bool finite_ = true;
  float largest_ = kLowest;
  uint64_t goal_ = 0;  // the weight that the current filter has still to reach
  uint32_t coarse_bin_ = 0;
  uint32_t deepest_ = ops::kDeepest;   // that the filters so far keep
  std::map<uint32_t, ops::Tie> ties_;  // the shortlist, by depth
  ops::Candidate best_;
};
static_assert(ops::kSampleBins * sizeof(uint64_t) <= ops::kSampleScratchBytes);

}  // namespace

Task run(const ops::Sample& uop, Context& context) {
  ops::SampleSettings settings;
  std::memcpy(&settings, context.at(uop.settings).row<void>(0), sizeof settings);
  Sampler sampler(settings, *context.at(uop.position).row<int32_t>(0),
                  context.at(uop.scratch).row<uint64_t>(0));

  const TileShape shape = ops::sample_tile(uop.cols);
  const int32_t passes = context.reg(uop.passes);
  for (int32_t pass = 0; pass < passes; ++pass) {
    sampler.begin(ops::sample_pass(settings, pass, passes));
    for (uint32_t first = 0; first < uop.cols; first += shape.cols) {
      const Matrix tile = co_await context.next_tile(shape, DType::kF32);
      sampler.take({tile.row<float>(0), std::min(shape.cols, uop.cols - first)}, first);
    }
    sampler.end();
  }
  *context.at(uop.out).row<int32_t>(0) = passes > 0 ? sampler.token() : settings.given;
}

}  // namespace headrace::cpu
#endif
