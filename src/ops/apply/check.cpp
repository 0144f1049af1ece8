// The checker takes the shape rule and the footprint of a short form on trust, as it does the handlers, and
// holds the µop to both.
#include <algorithm>

#include "check/rules.h"
#include "ops/apply/instance.h"

namespace headrace::ops {
namespace {

/// The µop must have the fields that the node gives its operator, and a piece that a tiling allows.
void expect_instance(const Uop& uop, Fit& f, const Region& piece) {
  const OpcodeInfo& info = info_of(uop);
  std::vector<Shape> inputs(info.short_form->inputs.size());
  for (uint32_t i = 0; i < inputs.size(); ++i) inputs[i] = f.shape(i);
  try {
    const Instance declared = Instance::of(info, f.attributes());
    Instance wanted = declared;
    const Shape shape = wanted.infer(inputs, f.result().dtype);
    f.expect(wanted.node_shape(inputs, shape) == f.result(),
             "the node's shape is not the one that its operator gives");
    f.expect(wanted.uop == declared.uop, "the node's attributes do not suit its inputs");
    for (const Field& field : info.attributes) {
      if (field.get(uop) == field.get(wanted.uop)) continue;
      f.expect(false, fmt::format("`{}` is {:.9g}, but should be {:.9g}", field.key, field.value(uop),
                                  field.value(wanted.uop)));
    }
    const auto allows = [&](const op::Tiling& tiling) { return widened(piece, tiling, shape) == piece; };
    f.expect(
        piece.row < shape.rows && piece.col < shape.cols && std::ranges::any_of(wanted.tilings(), allows),
        "no tiling of its operator has such a piece");
  } catch (const InputError& error) {
    f.expect(false, error.what());
  }
}

}  // namespace

void applied_signature(const Uop& uop, Signature& s) {
  const auto& word = uop.as<Applied>();
  const Instance instance{uop};
  require(word.rows != 0 && word.cols != 0, "the piece is empty");
  s.offset(word.col, kMaxCols - 1);
  const op::Footprint footprint = instance.footprint();
  s.writes(word.out, kReal, word.rows, word.cols);
  for (size_t i = 0; i < instance.form().inputs.size(); ++i) {
    const Place& place = word.inputs[i];
    const op::Need& need = footprint.inputs[i];
    if (need.is_streamed()) {
      require(place.dtype() != kI32, "`{}` is i32, but must be bf16 or f32", instance.form().inputs[i]);
      require(place.offset() + place.pitch() == 0, "`{}` is streamed, so it takes no offset or pitch",
              instance.form().inputs[i]);
    } else {
      s.reads(place, kReal, need.region.rows, need.region.cols);
    }
  }
  if (footprint.scratch_floats != 0) return s.scratch(word.scratch, 4 * footprint.scratch_floats);
  require(bits_as<uint32_t>(word.scratch) == 0, "`{}` takes no `scratch`", instance.info().name);
}

void applied_matches(const Uop& uop, Fit& f) {
  const Instance instance{uop};
  const Region piece = uop.is_memory() ? Region{f.event.row, uop.memory.rows, f.event.col, uop.memory.cols}
                                       : uop.as<Applied>().piece();
  f.row = piece.row;
  f.col = piece.col;
  expect_instance(uop, f, piece);
  // A store operator needs its piece of the first input, and each link from its corner.
  const op::Footprint footprint = uop.is_memory() ? op::Footprint{{{piece}}} : instance.footprint();
  for (uint32_t i = 0; i < instance.form().inputs.size(); ++i)
    f.needs(i, footprint.inputs[i].region.row, footprint.inputs[i].region.col);
}

void applied_takes(const Uop& uop, Taker& t) {
  const Instance instance{uop};
  const op::Footprint footprint = instance.footprint();
  for (size_t i = 0; i < instance.form().inputs.size(); ++i) {
    const op::Need& need = footprint.inputs[i];
    t.expect(uop.as<Applied>().inputs[i].dtype(), need.tile);
    for (Region part = first_tile(need); part.rows != 0; part = tile_after(need, part)) {
      const uint32_t row = part.row - need.region.row, col = part.col - need.region.col;
      t.column(i, {row, row + part.rows, col, col + part.cols});
    }
  }
}

}  // namespace headrace::ops
