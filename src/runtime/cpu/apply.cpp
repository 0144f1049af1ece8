#include "runtime/cpu/apply.h"

#include "isa/tile_order.h"

namespace headrace::cpu {

Task apply(const Uop& uop, Context& context) {
  const OperatorFields word = OperatorFields::of(uop.compute);
  const Instance instance = Instance::of(uop);
  const OperatorInfo& info = *instance.info;
  op::Cpu on{.piece = word.piece(),
             .result = view_of(context.at(word.out)),
             .floats = context.at(word.scratch).row<float>(0)};
  for (uint32_t i = 0; i < info.inputs.size(); ++i) on.views[i] = view_of(context.at(word.input(i)));

  if (info.take != nullptr) {
    const op::Footprint footprint = info.footprint(instance.parameters, on.piece);
    for (uint32_t i = 0; i < info.inputs.size(); ++i) {
      const op::Need& need = footprint.inputs[i];
      for (Region part = first_tile(need); part.rows != 0; part = tile_after(need, part)) {
        const Matrix tile = co_await context.next_tile(need.tile, word.input(i).dtype());
        info.take(instance.parameters, on, {view_of(tile), i, part});
      }
    }
  }
  if (info.run != nullptr) info.run(instance.parameters, on);
}

}  // namespace headrace::cpu
