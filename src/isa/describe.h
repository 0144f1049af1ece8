// From an operator's struct to its row of the registry. It needs nothing to link with, since it is also
// compiled into the libraries of operators from outside.
#pragma once

#include <cstring>
#include <type_traits>

#include "isa/operator.h"

namespace headrace {

template <class Op>
OperatorInfo describe_operator() {
  constexpr bool kIsStore = requires(Op op, op::Store on) { op.store(on); };
  constexpr size_t kInputs = Op::kInputs.size(), kBytes = std::is_empty_v<Op> ? 0 : sizeof(Op);
  static_assert(std::is_trivially_copyable_v<Op>, "an operator is the fields of an instruction");
  static_assert(kInputs >= 1, "an operator needs an input");
  static_assert(4 * kInputs + kBytes <= 4 * op::kWords, "the inputs and fields do not fit an instruction");
  static_assert(!kIsStore || (kInputs <= 1 + op::kMaxLinks && kBytes <= sizeof(MemoryFields::block)),
                "a store operator has up to two links, and two bytes of fields");

  static constexpr auto kUnpack = [](const Parameters& from) {
    Op op{};
    std::memcpy(static_cast<void*>(&op), from.data(), kBytes);
    return op;
  };
  // Member by member, which leaves padding zero.
  static constexpr auto kPack = [](Op op, std::vector<OperatorInfo::Member>& members) {
    Parameters to{};
    const auto field = [&]<class T>(std::string_view name, T& member) {
      static_assert(std::is_same_v<T, float> || ((std::is_enum_v<T> || std::is_unsigned_v<T>) &&
                                                 !std::is_same_v<T, bool> && sizeof(T) <= 4),
                    "a field is a float, or an unsigned integer or enumeration of up to 32 bits");
      const auto offset = reinterpret_cast<std::byte*>(&member) - reinterpret_cast<std::byte*>(&op);
      members.push_back({name, static_cast<uint32_t>(offset), sizeof(T), std::is_same_v<T, float>});
      std::memcpy(to.data() + offset, &member, sizeof(T));
    };
    if constexpr (kBytes != 0) op.fields(field);
    return to;
  };

  OperatorInfo info{
      .name = Op::kName, .opcode = Op::kOpcode, .inputs = {Op::kInputs.begin(), Op::kInputs.end()}};
  info.defaults = kPack(Op{}, info.members);
  info.infer = [](Parameters& parameters, op::Shapes inputs, DType result) {
    Op op = kUnpack(parameters);
    const Shape shape = op.infer(inputs, result);
    std::vector<OperatorInfo::Member> members;
    parameters = kPack(op, members);
    return shape;
  };
  if constexpr (kIsStore) {
    info.store = [](const Parameters& own, op::Store& on) -> bool { return kUnpack(own).store(on); };
  } else {
    constexpr bool kTakes = requires(Op op, op::Cpu on, op::CpuTile tile) { op.run(on, tile); };
    constexpr bool kRuns = requires(Op op, op::Cpu on) { op.run(on); };
    static_assert(kTakes || kRuns, "an operator needs a handler for the CPU");
    if constexpr (requires(Op op) { op.tilings(); })
      info.tilings = [](const Parameters& own) -> op::Tilings { return kUnpack(own).tilings(); };
    info.footprint = [](const Parameters& own, Region piece) { return kUnpack(own).footprint(piece); };
    info.reference = [](const Parameters& own, op::Matrices in, Matrix out) {
      kUnpack(own).reference(in, out);
    };
    if constexpr (kTakes)
      info.take = [](const Parameters& own, op::Cpu& on, const op::CpuTile& tile) {
        kUnpack(own).run(on, tile);
      };
    if constexpr (kRuns) info.run = [](const Parameters& own, op::Cpu& on) { kUnpack(own).run(on); };
  }
  return info;
}

template <class... Ops>
OperatorLibrary describe_library(const char* name) {
  return {.name = name, .operators = {describe_operator<Ops>()...}};
}

}  // namespace headrace
