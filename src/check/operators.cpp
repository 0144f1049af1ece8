#include "check/operators.h"

#include <algorithm>
#include <map>

#include "isa/operator.h"
#include "isa/tile_order.h"

namespace headrace::check {
namespace {

/// The µop must have the fields that the node gives its operator, and a piece that a tiling allows.
void expect_instance(Fit& f, const Region& piece) {
  const Instance actual = Instance::of(*f.event.uop);
  std::vector<Shape> inputs(actual.info->inputs.size());
  for (uint32_t i = 0; i < inputs.size(); ++i) inputs[i] = f.shape(i);
  try {
    const Instance declared = Instance::of(*actual.info, f.attributes());
    Instance wanted = declared;
    const Shape shape = wanted.infer(inputs, f.result().dtype);
    f.expect(shape == f.result(), "the node's shape is not the one that its operator gives");
    f.expect(wanted.parameters == declared.parameters, "the node's attributes do not suit its inputs");
    for (const OperatorInfo::Member& member : actual.info->members) {
      if (actual.bits(member) == wanted.bits(member)) continue;
      f.expect(false, fmt::format("`{}` is {:.9g}, but should be {:.9g}", member.name, actual.value(member),
                                  wanted.value(member)));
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

void applied(Fit& f) {
  const Region piece = OperatorFields::of(f.uop).piece();
  f.row = piece.row;
  f.col = piece.col;
  expect_instance(f, piece);
  const op::Footprint footprint = Instance::footprint_of(*f.event.uop);
  for (uint32_t i = 0; i < operator_of(*f.event.uop).inputs.size(); ++i)
    f.needs(i, footprint.inputs[i].region.row, footprint.inputs[i].region.col);
}

void applied_tiles(Taker& t) {
  const op::Footprint footprint = Instance::footprint_of(t.word);
  for (size_t i = 0; i < operator_of(t.word).inputs.size(); ++i) {
    const op::Need& need = footprint.inputs[i];
    t.expect(OperatorFields::of(t.uop).input(i).dtype(), need.tile);
    for (Region part = first_tile(need); part.rows != 0; part = tile_after(need, part)) {
      const uint32_t row = part.row - need.region.row, col = part.col - need.region.col;
      t.column(i, {row, row + part.rows, col, col + part.cols});
    }
  }
}

void stored_via(Fit& f) {
  const MemoryFields& store = f.event.memory();
  f.row = f.event.row;
  f.col = f.event.col;
  expect_instance(f, {f.row, store.rows, f.col, store.cols});
  f.needs(0, f.row, f.col);
  for (uint32_t i = 1; i < operator_of(*f.event.uop).inputs.size(); ++i) f.needs(i, 0, 0);
}

void expect_private_links(Step& step) {
  std::map<uint16_t, const Event*> links;
  for (const CoreEvents& core : step.cores) {
    for (const Event& store : core.memory) {
      for (size_t link = 0; store.uop->has_operator() && link + 1 < operator_of(*store.uop).inputs.size();
           ++link)
        links.emplace(store.memory().link(link), &store);
    }
  }
  if (links.empty()) return;
  for (const CoreEvents& core : step.cores) {
    for (const Event& event : core.memory) {
      for (const uint16_t id : {event.memory().tensor, event.memory().index}) {
        if (!links.contains(id)) continue;
        step.refuse({Rule::kUnproved,
                     fmt::format("`{}` is a link, which only store operators may touch",
                                 step.program.tensors[id].name),
                     {{&event, "touches it"}, {links[id], "has it as a link"}}});
      }
    }
  }
}

}  // namespace headrace::check
