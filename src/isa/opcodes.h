// The one opcode table. A row gives the enumerator, the mnemonic, the unit that runs the µop, and
// the fields of uop.h that it uses, as the text form lists them. `name:field` renames a field.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "isa/scalar.h"

// clang-format off
#define HEADRACE_OPCODES(X)                                                                              \
  /* region -> place. With `index`, row i is row index[index_row + i][0] of the plane. */                \
  X(kLoad,         "load",          kLoad,    "region to:place index wait after flow")                   \
  /* Likewise, but rereads the region until none of its words is kUnwritten. */                          \
  X(kLoadHandoff,  "load.handoff",  kLoad,    "region to:place after flow")                              \
  /* A hint that the region will be loaded soon. */                                                      \
  X(kPrefetch,     "prefetch",      kLoad,    "region flow")                                             \
  /* The pages that hold positions [first, last) -> a run of slots. A page is as tall as a tile, and */  \
  /* page p is tile-row index[index_row][p] of the plane. The region is in one tile. */                  \
  X(kLoadPages,    "load.pages",    kLoad,    "region index first last wait after flow")                 \
  /* region -> a run of slots, a tile each: by blocks of `block` rows, then columns, then rows. */       \
  X(kLoadTiles,    "load.tiles",    kLoad,    "region block weave more:next wait after flow")            \
  /* Likewise, of a tensor made of slabs of `span` rows, or columns if `across`. The region is in the */ \
  /* one whose slab i is slab index[index_row][i], or zeros if there is no such slab. */                 \
  X(kLoadPicked,   "load.picked",   kLoad,    "region index span across block weave more:next wait after flow") \
  /* As load.tiles, on every core of a cluster, with one copy of each tile for them all. */              \
  X(kLoadMulticast, "load.multicast", kLoad,  "region block weave more:next wait after flow")            \
  /* A run of slots, which a handler fills with a panel each -> region, from the left. */                \
  X(kStoreTiles,   "store.tiles",   kStore,   "region next signal flow")                                 \
  /* place -> region, indexed as in `load`. */                                                           \
  X(kStore,        "store",         kStore,   "region from:place index next signal flow")                \
  /* Likewise, never writing kUnwritten, and marks the region unwritten in the next step's copy. */      \
  X(kStoreHandoff, "store.handoff", kStore,   "region from:place flow")                                  \
  /* place -> region, by the handler of a store operator, whose own fields follow; see operator.h. */    \
  X(kStoreVia,     "store.via",     kStore,   "operator region from:place signal flow")                  \
                                                                                                         \
  /* Elementwise over [rows, cols], in float32; each operand is bf16 or f32. `copy` also takes i32. */   \
  X(kCopy,         "copy",          kCompute, "out a rows cols")                                         \
  X(kAdd,          "add",           kCompute, "out a b rows cols")                                       \
  X(kMul,          "mul",           kCompute, "out a b rows cols")                                       \
  X(kSwiglu,       "swiglu",        kCompute, "out gate:a up:b rows cols")                               \
  /* The remaining compute µops are defined in ops/NAME/op.h. */                                         \
  X(kRmsNorm,      "rms_norm",      kCompute, "out x:a weight:b scratch rows cols group:depth eps:scalar") \
  X(kRope,         "rope",          kCompute, "out x:a positions:b frequencies:c rows cols head:depth adjacent:streamed phase:block") \
  X(kMatvec,       "matvec",        kCompute, "out x:a scratch rows cols k:depth block streamed width")  \
  X(kAttention,    "attention",     kCompute, "out q:a k:b v:c scratch fresh:rows cols head:depth scale:scalar first last") \
  X(kAttentionPart, "attention_part", kCompute, "out q:a k:b v:c scratch rows cols head:depth fresh:block scale:scalar first last row:select") \
  X(kMerge,        "merge",         kCompute, "out parts:a owners:b rows cols head:depth row:block")     \
  X(kSample,       "sample",        kCompute, "out settings:a position:b scratch cols passes:last")      \
  X(kShrink,       "shrink",        kCompute, "out x:a mask:b scratch rows cols k:depth streamed first last") \
  X(kExpand,       "expand",        kCompute, "out addend:a shrunk:b rows cols ranks:depth parts:width phase:block last") \
  X(kRoute,        "route",         kCompute, "out logits:a scratch rows slots:cols experts:depth top:block normalises:streamed") \
  X(kWeigh,        "weigh",         kCompute, "out a weights:b rows cols span:depth phase:block")        \
  X(kSoftmax,      "softmax",       kCompute, "out a scratch rows cols")                                 \
  X(kChoose,       "choose",        kCompute, "out logits:a scratch rows top:cols experts:depth normalises:streamed") \
  X(kDeal,         "deal",          kCompute, "out scratch count:cols first:block tokens:rows top:width experts:depth list") \
  X(kCombine,      "combine",       kCompute, "out a weights:b rows cols top:depth")                     \
  /* A piece of the result of a registered operator, whose own fields follow. */                         \
  X(kApply,        "apply",         kCompute, "operator")                                                \
  /* These have the tensor cores, and take and give tiles alone. */                                      \
  X(kMatmul,       "matmul",        kCompute, "rows cols k:depth type:operands out:result gated adds addend async hold transposed") \
  X(kAttentionRows, "attention_rows", kCompute, "rows head:depth row:block window:cols scale:scalar first last")\
                                                                                                         \
  /* Runs the µops up to its `end` with dst = 0, 1, ... while dst < operand. */                          \
  X(kLoop,         "loop",          kControl, "dst operand")                                             \
  X(kEnd,          "end",           kControl, "")                                                        \
  /* Skips to the innermost loop's next iteration if `src compare operand` holds. */                     \
  X(kContinueIf,   "continue_if",   kControl, "src compare operand")                                     \
  /* dst = src OP operand, wrapping. Division truncates, and gives 0 where it is undefined. */           \
  X(kIadd,         "iadd",          kControl, "dst src operand")                                         \
  X(kIsub,         "isub",          kControl, "dst src operand")                                         \
  X(kImul,         "imul",          kControl, "dst src operand")                                         \
  X(kIdiv,         "idiv",          kControl, "dst src operand")                                         \
  X(kImin,         "imin",          kControl, "dst src operand")                                         \
  X(kImax,         "imax",          kControl, "dst src operand")                                         \
  /* dst = table[row + src][col], from an i32 tensor that no µop stores to. */                           \
  X(kRead,         "read",          kControl, "dst element")                                             \
  /* Runs tasks of pool number `operand` as they become ready, until none is left; see pool.h. */        \
  X(kClaim,        "claim",         kControl, "operand")
// clang-format on

namespace headrace {

enum class UopKind : uint8_t { kLoad, kStore, kCompute, kControl };

#define HEADRACE_ENUMERATOR(name, mnemonic, kind, fields) name,
enum class Opcode : uint8_t { HEADRACE_OPCODES(HEADRACE_ENUMERATOR) };
#undef HEADRACE_ENUMERATOR

struct OpcodeInfo {
  Opcode opcode;
  std::string_view mnemonic;
  UopKind kind;
  std::string_view fields;
};

#define HEADRACE_ROW(name, mnemonic, kind, fields) OpcodeInfo{Opcode::name, mnemonic, UopKind::kind, fields},
inline constexpr std::array kOpcodes{HEADRACE_OPCODES(HEADRACE_ROW)};
#undef HEADRACE_ROW

constexpr const OpcodeInfo& info_of(Opcode opcode) { return kOpcodes[static_cast<size_t>(opcode)]; }

/// The table is sorted by kind, so device code needs no lookup in memory.
HEADRACE_PORTABLE constexpr UopKind kind_of(Opcode opcode) {
  if (opcode >= Opcode::kLoop) return UopKind::kControl;
  if (opcode >= Opcode::kCopy) return UopKind::kCompute;
  return opcode >= Opcode::kStoreTiles ? UopKind::kStore : UopKind::kLoad;
}
static_assert(std::ranges::all_of(kOpcodes,
                                  [](const OpcodeInfo& info) { return kind_of(info.opcode) == info.kind; }));

}  // namespace headrace
