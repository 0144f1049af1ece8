#include "engine/step_times.h"

#include <algorithm>
#include <cmath>

#include "compiler/compile.h"
#include "engine/buckets.h"
#include "graph/op.h"
#include "headrace/error.h"
#include "isa/require.h"
#include "models/capacity.h"
#include "models/delta_net.h"
#include "ops/attention/op.h"
#include "ops/matvec/op.h"
#include "ops/skinny/op.h"

namespace headrace::llm {
namespace {

/// The contexts at which a step is priced.
constexpr uint32_t kShortContext = 128, kLongContext = 4096;

/// What one more cached position adds to the ops::block_attention() nodes that see all of them.
double ns_per_draft_position(const Graph& graph, const Machine& machine, const Costs& costs) {
  constexpr size_t kPerTile = 2;  // of the terms
  double ns = 0;
  for (const Node& node : graph.nodes()) {
    if (!node.op || node.op->name != "attention") continue;
    const Attributes& attributes = node.op->attributes;
    if (!attributes.contains("keys") || attributes.at("window") != 0) continue;
    const auto head = static_cast<uint32_t>(attributes.at("head"));
    const uint32_t tasks = node.shape.rows * graph[node.inputs[ops::kK]].shape.cols / head;
    const double tile_ns = std::max(ceil_div(tasks, machine.cores) * costs.of("attention")[kPerTile],
                                    tasks / (machine.ranks * costs.memory_rate) * kTileBytes);
    ns += tile_ns * head / ops::slice_cols(head) / ops::attention_tile(head).rows;
  }
  return ns;
}

}  // namespace

StepTimes::StepTimes(const Config& config, const Machine& machine, const Costs& costs)
    : config_(config),
      machine_(machine),
      costs_(costs),
      groups_(kv_groups(config)),
      rule_(split_rule(config, machine)) {}

void StepTimes::prepare() const {
  for (uint32_t rows = 2 * ops::kMatvecMaxRows; rows <= ops::kSkinnyMaxRows; rows *= 2)
    gain_of_refining(rows);
}

void StepTimes::prepare(uint32_t span, uint32_t length) const {
  ensure(span <= ops::kMatvecMaxRows, "the step is priced without gains_, which only one thread may use");
  line_for(splits_of(1, span, length).shape(1, span), std::launch::async);
}

Splits StepTimes::splits_of(uint32_t batch, uint32_t span, uint32_t longest) const {
  return round_splits(rule_, groups_, batch, span, longest + multi_step_limit(longest));
}

const std::shared_future<StepTimes::Line>& StepTimes::line_for(const StepShape& shape,
                                                               std::launch when) const {
  std::shared_future<Line>& line = lines_[shape];
  if (!line.valid()) line = std::async(when, &StepTimes::line_of, this, shape);
  return line;
}

double StepTimes::ns(uint32_t sequences, uint32_t span, uint32_t longest) const {
  const uint32_t batch = batch_for(sequences), rows = batch * span;
  if (rows > ops::kSkinnyMaxRows) return INFINITY;  // the cost model flatters a matmul of so few rows
  const Splits splits = splits_of(batch, span, longest);
  const StepShape shape = splits.shape(batch, span);
  const Line& line = line_for(shape, std::launch::deferred).get();
  const bool drains = shape.is_round() && !config_.drafter;
  const uint32_t split = longest_split(splits, std::vector(rows, longest));
  return line.ns + line.ns_per_position * split + line.ns_per_draft_position * (longest - split) +
         (drains ? costs_.drain_ns : 0);
}

/// To refine a plan takes most of a compile's time. It gains matvecs little, and skinny GEMMs the same in all
/// steps of as many rows.
StepTimes::Line StepTimes::line_of(const StepShape& shape) const try {
  const double first = predicted(shape, kShortContext, /*refines=*/false),
               slope = (predicted(shape, kLongContext, /*refines=*/false) - first) /
                       (kLongContext - kShortContext);
  const double gain =
      shape.rows() > ops::kMatvecMaxRows ? gain_of_refining(batch_for(shape.rows())).get() : 0;
  const double commit = shape.is_round() && config_.is_recurrent()
                            ? predict(commit_graph(config_, capacity_for(config_, kLongContext, {}), shape),
                                      machine_, {.costs = costs_, .refine = false})
                            : 0;
  const double of_drafts =
      shape.is_round() && config_.drafter
          ? ns_per_draft_position(step_graph(config_, capacity_for(config_, kLongContext, {}), shape),
                                  machine_, costs_)
          : 0;
  return {first + commit - gain - slope * kShortContext, slope, of_drafts};
} catch (const InputError&) {
  return {INFINITY};
}

const std::shared_future<double>& StepTimes::gain_of_refining(uint32_t rows) const {
  std::shared_future<double>& gain = gains_[rows];
  if (gain.valid()) return gain;
  return gain = std::async(std::launch::async, [this, shape = StepShape{.sequences = rows}] {
           return predicted(shape, kShortContext, /*refines=*/false) -
                  predicted(shape, kShortContext, /*refines=*/true);
         });
}

double StepTimes::predicted(const StepShape& shape, uint32_t positions, bool refines) const {
  const auto check_interrupt = [this] {
    if (is_closing_) throw Interrupted("");
  };
  return predict(step_graph(config_, capacity_for(config_, kLongContext, {}), shape), machine_,
                 {.costs = costs_, .check_interrupt = check_interrupt, .refine = refines}, positions);
}

}  // namespace headrace::llm
