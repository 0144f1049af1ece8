#include "runtime/cuda/fusion.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "isa/operands.h"
#include "ops/epilogue.h"
#include "ops/list.h"

namespace headrace::gpu {
namespace {

using ops::Epilogue;

template <class Op>
const Op* fields_if(const Uop& uop) {
  const uint32_t variant = static_cast<uint32_t>(uop.opcode) - ops::BuiltIn::kOpcode<Op>;
  return variant < ops::kOpcodeCount<Op> ? &uop.as<Op>() : nullptr;
}

bool are_same(const Operand& a, const Operand& b) {
  return bits_as<uint32_t>(a.place) == bits_as<uint32_t>(b.place) && a.rows == b.rows && a.cols == b.cols;
}

bool are_apart(const Operand& a, const Operand& b) {
  return a.end() <= b.place.offset() || b.end() <= a.place.offset();
}

bool takes_epilogue(const Uop& uop) {
  const auto* const norm = fields_if<ops::RmsNorm>(uop);
  return fields_if<ops::Matvec>(uop) != nullptr || (norm != nullptr && norm->is_of_few_heads());
}

/// What a µop does with the result in its operand number `input`, if an Epilogue can say that.
std::optional<Epilogue> as_epilogue(const Uop& uop, size_t input) {
  if (const auto* const map = fields_if<ops::Elementwise>(uop)) {
    const Place own = input == 0 ? map->a : map->b, other = input == 0 ? map->b : map->a;
    if (map->variant == ops::Elementwise::kAdd) return Epilogue{Epilogue::kAdd, own, map->out, other};
    if (map->variant == ops::Elementwise::kSwiglu && input == 1)
      return Epilogue{Epilogue::kSwiglu, own, map->out, other, {}, static_cast<uint32_t>(map->activation)};
  }
  const auto* const rope = fields_if<ops::Rope>(uop);
  if (rope == nullptr || input != 0 || !rope->adjacent || rope->by_row || rope->scaling.gain != 0 ||
      !std::has_single_bit(rope->head))
    return std::nullopt;
  return Epilogue{Epilogue::kRope,   rope->x, rope->out,  rope->positions,
                  rope->frequencies, 0,       rope->head, rope->phase};
}

bool follows_at_once(const Uop& first, const Uop& second) {
  return second.kind() == UopKind::kCompute && first.send == 0 && second.recv == 0;
}

/// A fused norm uses no scratch.
std::vector<Operand> places_of(const Uop& uop) {
  std::vector<Operand> places = operands_of(uop);
  if (fields_if<ops::RmsNorm>(uop) != nullptr)
    std::erase_if(places, [](const Operand& place) { return place.access == Access::kScratch; });
  return places;
}

/// Whether one µop writes what the other uses, outside the place that they may `share`.
bool conflict(const Uop& first, const Uop& second, const Operand& share = {}) {
  for (const Operand& a : places_of(first)) {
    for (const Operand& b : places_of(second)) {
      const bool only_read = a.access == Access::kRead && b.access == Access::kRead;
      if (!only_read && !are_apart(a, b) && !(are_same(a, share) && are_same(b, share))) return true;
    }
  }
  return false;
}

/// Of the first µop of `rest`. One thread does both µops for its own elements, while other threads are still
/// at the first. So the two may share nothing but its result.
std::optional<Epilogue> epilogue_of(std::span<const Uop> rest) {
  if (rest.size() < 2 || !takes_epilogue(rest[0]) || !follows_at_once(rest[0], rest[1])) return std::nullopt;
  const Operand result = operands_of(rest[0]).front();
  const std::vector<Operand> places = operands_of(rest[1]);
  const auto inputs = std::span(places).subspan(1);
  const auto is_result = [&](const Operand& operand) { return are_same(operand, result); };
  if (result.place.dtype() != DType::kF32 || std::ranges::count_if(inputs, is_result) != 1 ||
      conflict(rest[0], rest[1], result))
    return std::nullopt;
  return as_epilogue(rest[1], std::ranges::find_if(inputs, is_result) - inputs.begin());
}

/// Whether two matvecs differ only in where their results go, as those of a gated MLP do.
bool are_twins(Uop first, const Uop& second) {
  if (fields_if<ops::Matvec>(first) == nullptr || first.opcode != second.opcode) return false;
  first.as<ops::Matvec>().out = second.as<ops::Matvec>().out;
  return follows_at_once(first, second) && std::ranges::equal(first.compute, second.compute);
}

/// Whether `rest` starts with two norms that have epilogues, and can be done side by side.
bool has_two_norms(std::span<const Uop> rest) {
  if (rest.size() < 4 || !epilogue_of(rest) || !epilogue_of(rest.subspan(2))) return false;
  const auto *const first = fields_if<ops::RmsNorm>(rest[0]), *const second =
                                                                  fields_if<ops::RmsNorm>(rest[2]);
  return first != nullptr && second != nullptr && first->group == second->group &&
         follows_at_once(rest[1], rest[2]) && !conflict(rest[0], rest[2]) && !conflict(rest[0], rest[3]) &&
         !conflict(rest[1], rest[2]) && !conflict(rest[1], rest[3]);
}

/// Makes a run that starts with the first µop of `rest`, and returns its length.
size_t fuse_first(std::span<Uop> rest) {
  const std::optional<Epilogue> own = epilogue_of(rest), next = epilogue_of(rest.subspan(1));
  if (has_two_norms(rest)) {
    rest[3].as<Epilogue>() = *epilogue_of(rest.subspan(2));
    rest[1].as<Epilogue>() = *own;
    return 4;
  }
  if (!own && !(next && are_twins(rest[0], rest[1]))) return 1;
  rest[1].as<Epilogue>() = own ? *own : *next;
  return own ? 2 : 3;
}

}  // namespace

void fuse_small_uops(std::span<Uop> section) {
  for (size_t pc = 0; pc < section.size();) {
    const size_t length = fuse_first(section.subspan(pc));
    section[pc].stream = static_cast<uint8_t>(length - 1);
    section[pc].send = section[pc + length - 1].send;
    pc += length;
  }
}

}  // namespace headrace::gpu
