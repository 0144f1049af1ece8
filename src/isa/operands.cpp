#include "isa/operands.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>

#include "isa/fields.h"
#include "isa/footprint.h"
#include "isa/limits.h"
#include "isa/operator.h"
#include "isa/require.h"

namespace headrace {
namespace {

/// Collects the operands of one compute µop, under the names that the opcode table gives them.
class Signature {
 public:
  using Types = std::initializer_list<DType>;

  explicit Signature(const Uop& uop) : uop_(uop) {}

  /// Requires that `value`, a field of the µop, is a multiple of `step` in [step, most].
  void size(const uint32_t& value, uint32_t most, uint32_t step = 1) const {
    require(value >= step && value <= most, "`{}` is {}, but must be from {} to {}", key_of(&value), value,
            step, most);
    require(value % step == 0, "`{}` is {}, but must be a multiple of {}", key_of(&value), value, step);
  }

  void writes(const Place& place, Types types, uint32_t rows, uint32_t cols) {
    add(place, types, rows, cols, Access::kWrite);
  }

  void reads(const Place& place, Types types, uint32_t rows, uint32_t cols) {
    add(place, types, rows, cols, Access::kRead);
  }

  void scratch(uint32_t bytes) {
    require(uop_.compute.scratch.pitch() == 0, "`scratch` takes no pitch");
    add(uop_.compute.scratch, {DType::kF32}, 1, bytes / 4, Access::kScratch);
  }

  std::vector<Operand> take() { return std::move(operands_); }

 private:
  void add(const Place& place, Types types, uint32_t rows, uint32_t cols, Access access) {
    if (std::ranges::find(types, place.dtype()) == types.end()) {
      std::vector<const char*> names;
      for (const DType type : types) names.push_back(name_of(type));
      refuse("`{}` is {}, but must be {}", key_of(&place), name_of(place.dtype()), fmt::join(names, " or "));
    }
    operands_.push_back({key_of(&place), place, rows, cols, access});
  }

  std::string_view key_of(const void* member) const {
    const auto offset = static_cast<const std::byte*>(member) - reinterpret_cast<const std::byte*>(&uop_);
    const auto fields = fields_of(uop_.opcode);
    const auto field = std::ranges::find(fields, offset, &Field::offset);
    ensure(field != fields.end(), "a signature uses only its opcode's fields");
    return field->key;
  }

  const Uop& uop_;
  std::vector<Operand> operands_;
};

constexpr Signature::Types kReal{DType::kBf16, DType::kF32};
constexpr Signature::Types kBf16{DType::kBf16};
constexpr Signature::Types kF32{DType::kF32};
constexpr Signature::Types kI32{DType::kI32};

/// `out` and the first operand, both [rows, cols].
void unary(Signature& s, const ComputeFields& f, Signature::Types types = kReal) {
  s.size(f.rows, kMaxRows);
  s.size(f.cols, kMaxCols);
  s.writes(f.out, types, f.rows, f.cols);
  s.reads(f.a, types, f.rows, f.cols);
}

void binary(Signature& s, const ComputeFields& f) {
  unary(s, f);
  s.reads(f.b, kReal, f.rows, f.cols);
}

void rms_norm(Signature& s, const ComputeFields& f) {
  unary(s, f);
  s.size(f.depth, f.cols, f.depth == f.cols ? 1 : 8);
  s.size(f.cols, kMaxCols, f.depth);
  s.reads(f.b, kReal, 1, f.depth);
  s.scratch(kRmsNormScratchBytes);
}

void rope(Signature& s, const ComputeFields& f) {
  unary(s, f);
  s.size(f.depth, kMaxCols, 16);
  const uint32_t grain = f.streamed != 0 ? 8 : f.depth;
  s.size(f.cols, kMaxCols, grain);
  require(f.block < f.depth && f.block % grain == 0, "`phase` is {}, but must be a multiple of {} below {}",
          f.block, grain, f.depth);
  s.reads(f.b, kI32, f.rows, 1);
  s.reads(f.c, kF32, 1, f.depth / 2);
}

void matvec(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMatvecMaxRows);
  s.size(f.cols, kMaxCols);
  s.size(f.depth, kMaxCols);
  s.size(f.block, UINT16_MAX, kMatvecTileRows);  // as much as the field of load.tiles holds
  require(matvec_width(f) <= kMatvecTileCols && matvec_width(f) % (kLineBytes / 2) == 0,
          "`width` is {}, but must be a multiple of {} up to {}", matvec_width(f), kLineBytes / 2,
          kMatvecTileCols);
  s.writes(f.out, kReal, f.rows, f.cols);
  if (f.streamed == 0) s.reads(f.a, kBf16, f.rows, f.depth);
  s.scratch(matvec_scratch_bytes(f.rows, f.block));
}

void shrink(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMatvecMaxRows);
  s.size(f.cols, UINT16_MAX, kShrinkPageRanks);
  s.size(f.depth, kMaxCols);
  s.writes(f.out, kBf16, f.rows, f.cols);
  if (f.streamed == 0) s.reads(f.a, kBf16, f.rows, f.depth);
  s.reads(f.b, kF32, f.rows, f.cols);
  s.scratch(matvec_scratch_bytes(f.rows, f.cols));
}

void expand(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMatvecMaxRows);
  s.size(f.cols, kExpandMaxCols);
  s.size(f.depth, kMaxCols, kExpandPageRanks);
  require(f.block < kLineBytes / 2 && f.block % 8 == 0, "`phase` is {}, but must be a multiple of 8 below {}",
          f.block, kLineBytes / 2);
  unary(s, f);
  require(expand_parts(f) >= 1 && expand_parts(f) <= kExpandMaxParts,
          "`parts` is {}, but must be from 1 to {}", expand_parts(f), kExpandMaxParts);
  s.reads(f.b, kBf16, f.rows, expand_parts(f) * f.depth);
}

void route(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMatvecMaxRows);
  s.size(f.depth, kRouteMaxExperts);
  s.size(f.cols, f.depth);
  s.size(f.block, f.depth);
  s.writes(f.out, {DType::kF32, DType::kI32}, f.out.dtype() == DType::kI32 ? 1 : f.rows, f.cols);
  s.reads(f.a, kF32, f.rows, f.depth);
  s.scratch(route_scratch_bytes(f.rows, f.depth));
}

void weigh(Signature& s, const ComputeFields& f) {
  unary(s, f);
  s.size(f.cols, kMaxCols, 8);
  s.size(f.depth, kMaxCols, 8);
  require(f.block <= kMaxCols && f.block % 8 == 0, "`phase` is {}, but must be a multiple of 8 up to {}",
          f.block, kMaxCols);
  s.reads(f.b, kF32, f.rows, ceil_div(f.block + f.cols, f.depth));
}

void softmax(Signature& s, const ComputeFields& f) {
  unary(s, f);
  s.scratch(kSoftmaxScratchBytes);
}

void choose(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMaxRows);
  s.size(f.depth, kRouteMaxExperts);
  s.size(f.cols, std::min(f.depth, kChooseMaxTop));
  s.writes(f.out, {DType::kF32, DType::kI32}, f.rows, f.cols);
  s.reads(f.a, kF32, f.rows, f.depth);
  s.scratch(route_scratch_bytes(kComputeWarps, f.depth));
}

void deal(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kDealMaxTokens);
  s.size(f.depth, kRouteMaxExperts);
  s.size(f.cols, kMaxCols);
  require(deal_top(f) >= 1 && deal_top(f) <= kChooseMaxTop, "`top` is {}, but must be from 1 to {}",
          deal_top(f), kChooseMaxTop);
  require(f.block <= kMaxCols, "`first` is {}; the limit is {}", f.block, kMaxCols);
  const auto list = static_cast<DealList>(f.streamed);
  require(list <= DealList::kRows, "`list` is {}, but must be 0, 1 or 2", f.streamed);
  const bool is_row = list == DealList::kExperts;
  s.writes(f.out, kI32, is_row ? 1 : f.cols, is_row ? f.cols : 1);
  s.scratch(deal_scratch_bytes(f.rows, f.depth));
}

void combine(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMaxCols);
  s.size(f.cols, kMaxCols);
  s.size(f.depth, kChooseMaxTop);
  s.writes(f.out, kReal, f.rows, f.cols);
  s.reads(f.a, kReal, f.rows * f.depth, f.cols);
  s.reads(f.b, kF32, f.rows, f.depth);
}

void attention(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kAttentionMaxFresh);
  s.size(f.depth, 128, 64);
  s.size(f.cols, kAttentionMaxHeads * f.depth, f.depth);
  s.writes(f.out, kBf16, 1, f.cols);
  s.reads(f.a, kBf16, 1, f.cols);
  s.reads(f.b, kBf16, f.rows, f.depth);
  s.reads(f.c, kBf16, f.rows, f.depth);
  s.scratch(attention_scratch_bytes(f.cols / f.depth, f.depth));
}

void attention_part(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMaxRows);
  s.size(f.depth, 128, 64);
  s.size(f.cols, kAttentionMaxHeads * f.depth, f.depth);
  require(f.block <= 1, "`fresh` is {}, but must be 0 or 1", f.block);
  s.writes(f.out, kF32, 1, f.cols / f.depth * part_cols(f.depth));
  s.reads(f.a, kBf16, f.rows, f.cols);
  s.reads(f.b, kBf16, f.rows, f.depth);
  s.reads(f.c, kBf16, f.rows, f.depth);
  s.scratch(attention_scratch_bytes(f.cols / f.depth, f.depth));
}

void merge(Signature& s, const ComputeFields& f) {
  s.size(f.rows, kMaxRows);
  s.size(f.depth, 128, 64);
  s.size(f.cols, kMaxCols, f.depth);
  s.writes(f.out, kBf16, 1, f.cols);
  s.reads(f.a, kF32, f.rows, f.cols / f.depth * part_cols(f.depth));
  s.reads(f.b, kI32, f.rows, 1);
}

void sample(Signature& s, const ComputeFields& f) {
  s.size(f.cols, kMaxCols);
  s.writes(f.out, kI32, 1, 1);
  s.reads(f.a, kI32, 1, kSampleSettingsWords);
  s.reads(f.b, kI32, 1, 1);
  s.scratch(kSampleScratchBytes);
}

void matmul(const Signature& s, const Uop& uop) {
  const ComputeFields& f = uop.compute;
  const ProductFields product = ProductFields::of(f);
  s.size(f.rows, kPanelRows);
  s.size(f.cols, product.gated != 0 ? kPanelRows : 2 * kPanelRows);
  s.size(f.depth, kMaxCols);
  require(product.gated + product.adds <= 1, "`gated` and `adds` exclude each other");
  require(product.transposed == 0 || (product.operands == DType::kBf16 && product.gated == 0 &&
                                      f.cols <= kPanelRows && f.depth % transposed_panel().rows == 0),
          "`transposed` needs bf16, no `gated`, at most {} `cols`, and a `k` that is a multiple of {}",
          kPanelRows, transposed_panel().rows);
  require(product.adds != 0 || product.addend == DType::kBf16, "`addend` needs `adds`");
}

void attention_rows(const Signature& s, const ComputeFields& f) {
  s.size(f.rows, kPanelRows);
  s.size(f.depth, 128, 64);
  require(f.block <= kMaxCols, "`row` is {}; the limit is {}", f.block, kMaxCols);
  require(f.cols <= INT32_MAX, "`window` is {}; the limit is {}", f.cols, INT32_MAX);
}

/// The places that the operator's footprint gives.
std::vector<Operand> applied_operands(const Uop& uop) {
  const OperatorFields f = OperatorFields::of(uop.compute);
  const OperatorInfo& info = operator_of(uop);
  require(f.rows != 0 && f.cols != 0, "the piece is empty");
  const op::Footprint footprint = Instance::footprint_of(uop);

  std::vector<Operand> operands{{"out", f.out, f.rows, f.cols, Access::kWrite}};
  require(f.out.dtype() != DType::kI32, "`out` is i32, but must be bf16 or f32");
  for (size_t i = 0; i < info.inputs.size(); ++i) {
    const Place place = f.input(i);
    const op::Need& need = footprint.inputs[i];
    require(place.dtype() != DType::kI32, "`{}` is i32, but must be bf16 or f32", info.inputs[i]);
    require(!need.is_streamed() || place.offset() + place.pitch() == 0,
            "`{}` is streamed, so it takes no offset or pitch", info.inputs[i]);
    if (!need.is_streamed()) operands.push_back({info.inputs[i], place, need.region.rows, need.region.cols});
  }
  if (footprint.scratch_floats == 0) {
    require(bits_as<uint32_t>(f.scratch) == 0, "`{}` takes no `scratch`", info.name);
  } else {
    require(f.scratch.dtype() == DType::kF32 && f.scratch.pitch() == 0,
            "`scratch` must be f32, with no pitch");
    operands.push_back({"scratch", f.scratch, 1, footprint.scratch_floats, Access::kScratch});
  }
  return operands;
}

std::vector<Operand> compute_operands(const Uop& uop) {
  Signature s(uop);
  const ComputeFields& f = uop.compute;
  switch (uop.opcode) {
    case Opcode::kCopy: unary(s, f, f.out.dtype() == DType::kI32 ? kI32 : kReal); break;
    case Opcode::kAdd:
    case Opcode::kMul:
    case Opcode::kSwiglu: binary(s, f); break;
    case Opcode::kRmsNorm: rms_norm(s, f); break;
    case Opcode::kRope: rope(s, f); break;
    case Opcode::kMatvec: matvec(s, f); break;
    case Opcode::kAttention: attention(s, f); break;
    case Opcode::kAttentionPart: attention_part(s, f); break;
    case Opcode::kMerge: merge(s, f); break;
    case Opcode::kSample: sample(s, f); break;
    case Opcode::kShrink: shrink(s, f); break;
    case Opcode::kExpand: expand(s, f); break;
    case Opcode::kRoute: route(s, f); break;
    case Opcode::kWeigh: weigh(s, f); break;
    case Opcode::kSoftmax: softmax(s, f); break;
    case Opcode::kChoose: choose(s, f); break;
    case Opcode::kDeal: deal(s, f); break;
    case Opcode::kCombine: combine(s, f); break;
    case Opcode::kApply: return applied_operands(uop);
    case Opcode::kMatmul: matmul(s, uop); break;
    case Opcode::kAttentionRows: attention_rows(s, f); break;
    default: ensure(false, "every compute opcode has a signature");
  }
  return s.take();
}

}  // namespace

std::vector<Operand> operands_of(const Uop& uop) {
  if (uop.kind() == UopKind::kCompute) return compute_operands(uop);

  const auto fields = fields_of(uop.opcode);
  const auto place = std::ranges::find(fields, Syntax::kPlace, &Field::syntax);
  if (place == fields.end()) return {};
  const Access access = uop.kind() == UopKind::kLoad ? Access::kWrite : Access::kRead;
  return {{place->key, uop.memory.place, uop.memory.rows, uop.memory.cols, access}};
}

bool is_matrix_work(const Uop& uop) {
  return takes_tiles(uop) || uop.opcode == Opcode::kAttention || uop.opcode == Opcode::kAttentionPart;
}

bool takes_tiles(const Uop& uop) {
  if (uop.opcode == Opcode::kApply) return operator_of(uop).take != nullptr;
  if (uop.opcode == Opcode::kAttention || uop.opcode == Opcode::kAttentionPart) return uop.compute.last != 0;
  return uop.opcode == Opcode::kMatvec || uop.opcode == Opcode::kSample || uop.opcode == Opcode::kShrink ||
         uop.opcode == Opcode::kExpand || uop.opcode == Opcode::kDeal || gives_tiles(uop.opcode);
}

DType result_type(const Uop& uop) {
  if (uop.opcode == Opcode::kMatmul) return ProductFields::of(uop.compute).result;
  return (uop.is_memory() ? uop.memory.place : uop.compute.out).dtype();
}

}  // namespace headrace
