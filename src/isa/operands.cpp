#include "isa/operands.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>

#include "isa/limits.h"
#include "isa/require.h"

namespace headrace {

Signature::Signature(const Uop& uop) : takes_tiles(is_matrix_work(uop)), uop_(uop), info_(info_of(uop)) {
  info_.signature(uop, *this);
}

void Signature::size(const uint32_t& field, uint32_t most, uint32_t step) const {
  if (field < step || field > most)
    refuse("`{}` is {}, but must be from {} to {}", key_of(&field), field, step, most);
  offset(field, most, step);
}

void Signature::offset(const uint32_t& field, uint32_t most, uint32_t step) const {
  if (field > most) refuse("`{}` is {}; the limit is {}", key_of(&field), field, most);
  if (field % step != 0) refuse("`{}` is {}, but must be a multiple of {}", key_of(&field), field, step);
}

void Signature::writes(const Place& field, Types types, uint32_t rows, uint32_t cols) {
  add(field, types, rows, cols, Access::kWrite);
}

void Signature::reads(const Place& field, Types types, uint32_t rows, uint32_t cols) {
  add(field, types, rows, cols, Access::kRead);
}

void Signature::scratch(const Place& field, uint32_t bytes) {
  require(field.pitch() == 0, "`scratch` takes no pitch");
  add(field, {DType::kF32}, 1, bytes / 4, Access::kScratch);
}

void Signature::maps(const Place& out, const Place& in, const uint32_t& rows, const uint32_t& cols,
                     Types types) {
  size(rows, kMaxRows);
  size(cols, kMaxCols);
  writes(out, types, rows, cols);
  reads(in, types, rows, cols);
}

void Signature::add(const Place& field, Types types, uint32_t rows, uint32_t cols, Access access) {
  if (std::ranges::find(types, field.dtype()) == types.end()) {
    std::vector<const char*> names;
    for (const DType type : types) names.push_back(name_of(type));
    refuse("`{}` is {}, but must be {}", key_of(&field), name_of(field.dtype()), fmt::join(names, " or "));
  }
  operands.push_back({key_of(&field), field, rows, cols, access});
}

std::string_view Signature::key_of(const void* field) const {
  const auto offset = static_cast<const std::byte*>(field) - reinterpret_cast<const std::byte*>(&uop_);
  const auto found = std::ranges::find(info_.fields, offset, &Field::offset);
  ensure(found != info_.fields.end(), "a signature uses only its µop's fields");
  return found->key;
}

std::vector<Operand> operands_of(const Uop& uop) {
  if (uop.kind() == UopKind::kCompute) return Signature(uop).operands;

  const std::vector<Field>& fields = info_of(uop).fields;
  const auto place = std::ranges::find(fields, Syntax::kPlace, &Field::syntax);
  if (place == fields.end()) return {};
  const Access access = uop.kind() == UopKind::kLoad ? Access::kWrite : Access::kRead;
  return {{place->key, uop.memory.place, uop.memory.rows, uop.memory.cols, access}};
}

DType result_type(const Uop& uop) {
  if (uop.is_memory()) return uop.memory.place.dtype();
  const std::vector<Field>& fields = info_of(uop).fields;
  const auto out = std::ranges::find(fields, "out", &Field::key);
  if (out == fields.end()) return DType::kBf16;
  return out->syntax == Syntax::kType ? static_cast<DType>(out->get(uop))
                                      : bits_as<Place>(out->get(uop)).dtype();
}

std::vector<uint16_t> links_of(const Uop& uop) {
  std::vector<uint16_t> links;
  for (const Field& field : info_of(uop).fields) {
    if (field.syntax == Syntax::kTensor) links.push_back(static_cast<uint16_t>(field.get(uop)));
  }
  return links;
}

std::vector<bool> linked_tensors(const Program& program) {
  std::vector<bool> linked(program.tensors.size());
  program.for_each_uop([&](const Uop& uop) {
    for (const uint16_t id : links_of(uop)) linked[id] = true;
  });
  return linked;
}

}  // namespace headrace
