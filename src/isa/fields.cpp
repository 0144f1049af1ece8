#include "isa/fields.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "isa/operator.h"
#include "isa/require.h"

namespace headrace {
namespace {

static_assert(std::endian::native == std::endian::little, "Field::get and set copy a number's low bytes");

struct Member {
  uint32_t offset, bytes;
};

constexpr Field make_field(std::string_view key, Syntax syntax, std::initializer_list<Member> members) {
  Field field{
      .key = key, .syntax = syntax, .offset = members.begin()->offset, .bytes = members.begin()->bytes};
  for (const Member member : members) field.mask |= ((uint64_t{1} << member.bytes) - 1) << member.offset;
  return field;
}

// clang-format off
#define AT(member) Member{offsetof(Uop, member), sizeof(std::declval<Uop>().member)}
#define FIELD(group, name, syntax) make_field(#name, Syntax::syntax, {AT(group.name)})

constexpr Field kStream = make_field("stream", Syntax::kNumber, {AT(stream)});
constexpr Field kRecv = make_field("recv", Syntax::kFlag, {AT(recv)});
constexpr Field kSend = make_field("send", Syntax::kFlag, {AT(send)});

constexpr std::array kMemoryFields{
    make_field("region", Syntax::kRegion,
               {AT(memory.tensor), AT(memory.plane), AT(memory.plane_reg), AT(memory.plane_scale),
                AT(memory.row), AT(memory.rows), AT(memory.row_reg),
                AT(memory.col), AT(memory.cols), AT(memory.col_reg)}),
    make_field("index", Syntax::kIndex, {AT(memory.index), AT(memory.index_row)}),
    FIELD(memory, place, kPlace),
    FIELD(memory, wait, kDependency),  FIELD(memory, signal, kDependency),
    FIELD(memory, first, kRegister),   FIELD(memory, last, kRegister),
    FIELD(memory, block, kNumber),     FIELD(memory, flow, kNumber),   FIELD(memory, after, kNumber),
    FIELD(memory, next, kFlag),        FIELD(memory, weave, kNumber),
    make_field("span", Syntax::kNumber, {Member{offsetof(Uop, memory.first), 2}}),
    make_field("across", Syntax::kFlag, {AT(memory.place)}),
    make_field("operator", Syntax::kOperator, {AT(memory.after)}),
};

constexpr std::array<Member, op::kMaxLinks> kLinks{AT(memory.index_row), Member{offsetof(Uop, memory.first), 2}};

constexpr Member kPieceCol{offsetof(Uop, applied.row) + 4, 3}, kOperatorCode{kPieceCol.offset + 3, 1};
constexpr Field kOut = FIELD(applied, out, kPlace);
constexpr std::array kPieceFields{
    FIELD(applied, scratch, kPlace),   FIELD(applied, row, kNumber),   FIELD(applied, rows, kNumber),
    make_field("col", Syntax::kNumber, {kPieceCol}),                   FIELD(applied, cols, kNumber),
};

constexpr std::array kComputeFields{
    FIELD(compute, out, kPlace),       FIELD(compute, scratch, kPlace),
    FIELD(compute, a, kPlace),         FIELD(compute, b, kPlace),      FIELD(compute, c, kPlace),
    FIELD(compute, rows, kNumber),     FIELD(compute, cols, kNumber),
    FIELD(compute, depth, kNumber),    FIELD(compute, block, kNumber),
    FIELD(compute, first, kRegister),  FIELD(compute, last, kRegister),   FIELD(compute, select, kRegister),
    FIELD(compute, scalar, kFloat),    FIELD(compute, streamed, kFlag),
    make_field("width", Syntax::kNumber, {AT(compute.c)}),
    make_field("list", Syntax::kNumber, {AT(compute.streamed)}),
    make_field("operator", Syntax::kOperator, {kOperatorCode}),
    FIELD(product, operands, kType),   FIELD(product, result, kType),     FIELD(product, addend, kType),
    FIELD(product, gated, kFlag),      FIELD(product, adds, kFlag),
    FIELD(product, async, kFlag),      FIELD(product, hold, kFlag),       FIELD(product, transposed, kFlag),
};

constexpr std::array kControlFields{
    make_field("operand", Syntax::kOperand, {AT(control.reg), AT(control.immediate)}),
    make_field("element", Syntax::kElement, {AT(control.table), AT(control.src), AT(control.row), AT(control.col)}),
    FIELD(control, dst, kRegister),    FIELD(control, src, kRegister), FIELD(control, compare, kCompare),
};

#undef FIELD
#undef AT
// clang-format on

/// `word` is `member` or `key:member`.
Field resolve(std::string_view word, UopKind kind) {
  std::span<const Field> known = kMemoryFields;
  if (kind == UopKind::kCompute) known = kComputeFields;
  if (kind == UopKind::kControl) known = kControlFields;

  const size_t colon = word.find(':');
  const auto found =
      std::ranges::find(known, colon == std::string_view::npos ? word : word.substr(colon + 1), &Field::key);
  ensure(found != known.end(), "the opcode table names only known fields");
  Field field = *found;
  field.key = word.substr(0, colon);
  return field;
}

std::vector<Field> resolve(const OpcodeInfo& info) {
  std::vector<Field> fields;
  for (size_t start = 0; start < info.fields.size();) {
    const size_t end = std::min(info.fields.find(' ', start), info.fields.size());
    fields.push_back(resolve(info.fields.substr(start, end - start), info.kind));
    start = end + 1;
  }
  switch (info.kind) {
    case UopKind::kLoad: fields.insert(fields.end(), {kStream, kSend}); break;
    case UopKind::kStore: fields.insert(fields.end(), {kStream, kRecv}); break;
    case UopKind::kCompute: fields.insert(fields.end(), {kRecv, kSend}); break;
    case UopKind::kControl: break;
  }
  return fields;
}

}  // namespace

uint32_t Field::get(const Uop& uop) const {
  uint32_t value = 0;
  std::memcpy(&value, reinterpret_cast<const std::byte*>(&uop) + offset, bytes);
  return value;
}

void Field::set(Uop& uop, uint32_t value) const {
  std::memcpy(reinterpret_cast<std::byte*>(&uop) + offset, &value, bytes);
}

std::span<const Field> fields_of(Opcode opcode) {
  static const auto table = [] {
    std::array<std::vector<Field>, kOpcodes.size()> rows;
    std::ranges::transform(kOpcodes, rows.begin(), [](const OpcodeInfo& info) { return resolve(info); });
    return rows;
  }();
  return table.at(static_cast<size_t>(opcode));
}

uint32_t parameters_offset(const OperatorInfo& info) {
  return info.is_store() ? offsetof(Uop, memory.block)
                         : offsetof(Uop, applied.words) + 4 * info.inputs.size();
}

std::vector<Field> fields_for(const OperatorInfo& info) {
  std::vector<Field> own;
  if (info.is_store()) {
    for (size_t i = 1; i < info.inputs.size(); ++i)
      own.push_back(make_field(info.inputs[i], Syntax::kTensor, {kLinks.at(i - 1)}));
  } else {
    own.push_back(kOut);
    for (uint32_t offset = offsetof(Uop, applied.words); const std::string_view input : info.inputs)
      own.push_back(make_field(input, Syntax::kPlace, {{std::exchange(offset, offset + 4), 4}}));
    own.insert(own.end(), kPieceFields.begin(), kPieceFields.end());
  }
  for (const auto& [name, offset, bytes, is_real] : info.members) {
    own.push_back(make_field(name, is_real ? Syntax::kFloat : Syntax::kNumber,
                             {{parameters_offset(info) + offset, bytes}}));
  }
  std::vector<Field> fields = resolve(info_of(info.is_store() ? Opcode::kStoreVia : Opcode::kApply));
  fields.insert(fields.end() - 2, own.begin(), own.end());  // ahead of those that steer the queues
  return fields;
}

Uop blank_uop(Opcode opcode) {
  switch (kind_of(opcode)) {
    case UopKind::kCompute: return {opcode, ComputeFields{}};
    case UopKind::kControl: return {opcode, ControlFields{}};
    default: return {opcode, MemoryFields{}};
  }
}

Uop used_part(const Uop& uop) {
  uint64_t used = 0;
  for (const Field& field : fields_of(uop)) used |= field.mask;

  Uop part = blank_uop(uop.opcode);
  const auto from = std::as_bytes(std::span(&uop, 1));
  const auto to = std::as_writable_bytes(std::span(&part, 1));
  for (size_t i = 0; i < sizeof(Uop); ++i) {
    if ((used >> i & 1) != 0) to[i] = from[i];
  }
  return part;
}

bool is_optional(const Field& field, const Uop& uop) {
  if (field.syntax != Syntax::kPlace)
    return uop.kind() != UopKind::kControl && !is_bare(field) && field.syntax != Syntax::kTensor;
  if (uop.opcode == Opcode::kApply) return field.offset == offsetof(Uop, applied.scratch);
  return (uop.opcode == Opcode::kMatvec || uop.opcode == Opcode::kShrink) && uop.compute.streamed != 0 &&
         field.offset == offsetof(Uop, compute.a);
}

}  // namespace headrace
