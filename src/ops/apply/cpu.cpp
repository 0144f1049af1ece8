#include "isa/cpu_handler.h"
#include "ops/apply/instance.h"

namespace headrace::ops {

cpu::Task run_applied(const Uop& uop, cpu::Context& context) {
  const auto& word = uop.as<Applied>();
  const ShortForm& form = *info_of(uop).short_form;
  op::Cpu on{.piece = word.piece(),
             .result = context.at(word.out).view(),
             .floats = context.at(word.scratch).row<float>(0)};
  for (uint32_t i = 0; i < form.inputs.size(); ++i) on.views[i] = context.at(word.inputs[i]).view();

  if (form.take != nullptr) {
    const op::Footprint footprint = form.footprint(uop, on.piece);
    for (uint32_t i = 0; i < form.inputs.size(); ++i) {
      const op::Need& need = footprint.inputs[i];
      for (Region part = first_tile(need); part.rows != 0; part = tile_after(need, part)) {
        const cpu::Matrix tile = co_await context.next_tile(need.tile, word.inputs[i].dtype());
        form.take(uop, on, {tile.view(), i, part});
      }
    }
  }
  if (form.run != nullptr) form.run(uop, on);
}

}  // namespace headrace::ops
