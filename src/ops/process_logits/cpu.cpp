#include <cstring>

#include "isa/address.h"
#include "isa/cpu_handler.h"
#include "ops/process_logits/op.h"

namespace headrace::cpu {

Task run(const ops::ProcessLogits& uop, Context& context) {
  const auto settings = *context.at(uop.settings).row<const ops::ProcessSettings>(0);
  auto* const out = context.at(uop.out).row<float>(0);
  std::memmove(out, context.at(uop.logits).row<float>(0), uop.cols * sizeof(float));
  if (settings.is_masked != 0) {
    const uint32_t* const mask = context.at(uop.mask).row<uint32_t>(0);
    for (uint32_t i = 0; i < uop.cols; ++i) out[i] = ops::masked(out[i], (mask[i / 32] >> i % 32 & 1) != 0);
  }

  for (uint32_t pass = 0; pass < 2; ++pass) {
    const ops::EditList list = pass == 0 ? settings.shared : settings.own;
    const PageRange tiles = tiles_between(context.reg(pass == 0 ? uop.shared_first : uop.own_first),
                                          context.reg(pass == 0 ? uop.shared_last : uop.own_last), uop.tiles);
    for (uint32_t number = tiles.first; number < tiles.first + tiles.count; ++number) {
      const Matrix tile = co_await context.next_tile({1, ops::kEditTileCols}, DType::kI32);
      for (uint32_t i = 0; i < ops::kEditsPerTile; ++i) {
        const ops::Edit edit = tile.row<ops::Edit>(0)[i];
        const uint32_t col = edit.token() - uop.col;
        if (list.has(number * ops::kEditsPerTile + i) && col < uop.cols)
          out[col] = edit.applied_to(out[col], settings.repetition_penalty);
      }
    }
  }
}

}  // namespace headrace::cpu
