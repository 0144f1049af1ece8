#include "ops/apply.h"

#include <algorithm>
#include <cstring>

#include "graph/op.h"
#include "isa/operator.h"
#include "isa/require.h"
#include "ops/elementwise/op.h"

namespace headrace::ops {
namespace {

/// What the Ops of both kinds of registered operator share.
class Registered : public Op {
 public:
  Registered(const Instance& instance, const Shape& shape, const op::Tiling& tiling)
      : instance_(instance), shape_(shape), tiling_(tiling) {}

  std::string_view name() const override { return instance_.info->name; }
  Attributes attributes() const override { return instance_.attributes(); }

 protected:
  Region least_piece(uint32_t row, uint32_t col) const { return widened({row, 1, col, 1}, tiling_, shape_); }

  Grain grain_of(uint64_t bytes) const {
    const Region least = least_piece(0, 0);
    return {.rows = least.rows, .cols = round_up(least.cols, 8U), .bytes = bytes, .heavy = tiling_.heavy};
  }

  Instance instance_;
  Shape shape_;
  op::Tiling tiling_;
};

class Applied final : public Registered {
 public:
  Applied(const Instance& instance, const std::vector<Shape>& inputs, const Shape& shape,
          const op::Tiling& tiling)
      : Registered(instance, shape, tiling), inputs_(inputs) {
    const Region first = least_piece(0, 0), last = least_piece(shape.rows - 1, shape.cols - 1);
    require(first.rows <= kLargestPiece && first.cols <= kLargestPiece,
            "{}: its least piece is {}x{}; expected at most {} each way", instance.info->name, first.rows,
            first.cols, kLargestPiece);
    const op::Footprint of_first = instance.footprint(first, inputs),
                        of_last = instance.footprint(last, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const op::Need& need = of_first.inputs[i];
      const bool is_pointwise = need.region == first && of_last.inputs[i].region == last;
      reaches_.push_back(is_pointwise ? Reach::kPointwise : Reach::kWindow);
      if (need.is_streamed()) reaches_.back() = Reach::kTiles;
      bytes_ += uint64_t{need.region.rows} * need.region.cols * bytes_of(inputs[i].dtype);
    }
  }

  Reach reach(size_t input) const override { return reaches_[input]; }
  Grain grain() const override { return grain_of(bytes_); }

  std::vector<Decomposition> decompositions(const Shape& /*shape*/) const override {
    std::vector<Decomposition> offers;
    const op::Tilings tilings = instance_.tilings();
    for (const op::Tiling& tiling : std::span(tilings).subspan(1)) {
      const auto op = std::make_shared<Applied>(instance_, inputs_, shape_, tiling);
      const Region least = op->least_piece(0, 0);
      offers.push_back(replaced_by(fmt::format("into pieces of {}x{}", least.rows, least.cols), op,
                                   {.rows = least.rows, .cols = least.cols}));
    }
    return offers;
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    instance_.info->reference(instance_.parameters, inputs, result);
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Region all = widened(region, tiling_, shape_);
    const Place out = lowering.result(all);
    const uint32_t widest =
        all.cols <= kLargestPiece ? all.cols : kLargestPiece / tiling_.cols * tiling_.cols;
    for (uint32_t done = 0; done < all.cols; done += widest)
      compute(lowering, {all.row, all.rows, all.col + done, std::min(widest, all.cols - done)},
              out.from(0, done));

    const Place part = out.from(region.row - all.row, region.col - all.col);
    return {part.dtype(), part.offset(), region.rows == 1 ? 0 : part.pitch()};
  }

 private:
  void compute(Lowering& lowering, const Region& piece, Place out) const {
    const op::Footprint needs = instance_.footprint(piece, inputs_);
    std::vector<Place> places;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const op::Need& need = needs.inputs[i];
      require(need.is_streamed() == (reach(i) == Reach::kTiles), "{}: `{}` is streamed for only some pieces",
              name(), instance_.info->inputs[i]);
      places.push_back(need.is_streamed() ? Place(inputs_[i].dtype, 0, 0) : lowering.operand(i, need.region));
    }
    // Only now, since an operand that is computed here may take tiles of its own.
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const op::Need& need = needs.inputs[i];
      if (need.is_streamed()) lowering.load_tiles(i, need.region, need.tile, need.tile.rows);
    }
    const Place scratch = needs.scratch_floats != 0 ? lowering.scratch(4 * needs.scratch_floats) : Place{};
    lowering.compute(Opcode::kApply, bits_as<ComputeFields>(instance_.word(piece, out, places, scratch)));
  }

  std::vector<Shape> inputs_;
  std::vector<Reach> reaches_;
  uint64_t bytes_ = 0;  // that the least piece reads
};

class StoredVia final : public Registered {
 public:
  using Registered::Registered;

  Reach reach(size_t input) const override { return input == 0 ? Reach::kPointwise : Reach::kTable; }
  Grain grain() const override { return grain_of(uint64_t{2} * kGranuleBytes); }
  bool stores_itself() const override { return true; }

  void evaluate(std::span<const Matrix> /*inputs*/, const Matrix& /*result*/) const override {
    refuse("{}: the result of a store operator depends on more than the graph, so it has no reference",
           name());
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    MemoryFields fields{.row = region.row,
                        .col = region.col,
                        .rows = region.rows,
                        .cols = region.cols,
                        .place = lowering.operand(0, region),
                        .after = instance_.info->opcode};
    std::memcpy(&fields.block, instance_.parameters.data(), sizeof fields.block);
    for (size_t i = 1; i < instance_.info->inputs.size(); ++i) fields.set_link(i - 1, lowering.table_id(i));
    lowering.store_result(Opcode::kStoreVia, fields);
    return fields.place;
  }
};

}  // namespace

Value apply(Graph& graph, std::string_view name, std::vector<Value> inputs, const Attributes& attributes,
            DType result) {
  std::vector<Shape> shapes(inputs.size());
  std::ranges::transform(inputs, shapes.begin(), [&](Value input) { return graph[input].shape; });
  const auto [instance, shape] = instantiate(name, shapes, attributes, result);
  const op::Tiling tiling = instance.tilings().front();
  if (!instance.info->is_store())
    return graph.add(std::make_shared<Applied>(instance, shapes, shape, tiling), std::move(inputs), shape);

  // The copy takes the sinks, and costs nothing where it is fused.
  const Value stored =
      graph.add(std::make_shared<StoredVia>(instance, shape, tiling), std::move(inputs), shape);
  return cast(graph, stored, result);
}

}  // namespace headrace::ops
