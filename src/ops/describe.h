// From an operator's struct to its rows of the registry. Modules of operators compile this too.
#pragma once

#include <cstring>
#include <type_traits>

#include "ops/apply/instance.h"
#include "ops/operator_list.h"

namespace headrace::ops {

template <class T>
constexpr Syntax syntax_of() {
  if (std::is_same_v<T, Place>) return Syntax::kPlace;
  if (std::is_same_v<T, Register>) return Syntax::kRegister;
  if (std::is_same_v<T, Flag>) return Syntax::kFlag;
  if (std::is_same_v<T, DType>) return Syntax::kType;
  if (std::is_same_v<T, Encoding>) return Syntax::kEncoding;
  return std::is_same_v<T, float> ? Syntax::kFloat : Syntax::kNumber;
}

/// The fields of a struct that lies at byte `start` of a µop.
template <class Op>
std::vector<Field> fields_of(Op op, uint32_t start) {
  std::vector<Field> fields;
  const auto field = [&]<class T>(std::string_view name, T& member) {
    constexpr bool kIsNumber = (std::is_enum_v<T> || std::is_unsigned_v<T>) && !std::is_same_v<T, bool>;
    static_assert(sizeof(T) <= 4 && (kIsNumber || std::is_same_v<T, float> ||
                                     (!kIsShort<Op> && syntax_of<T>() != Syntax::kNumber)),
                  "a field is a float, or an unsigned integer or enumeration of up to 32 bits");
    const auto offset = reinterpret_cast<std::byte*>(&member) - reinterpret_cast<std::byte*>(&op);
    const Syntax syntax = kIsShort<Op> && kIsNumber ? Syntax::kNumber : syntax_of<T>();
    fields.push_back({name, syntax, {{start + static_cast<uint32_t>(offset), sizeof(T)}}});
  };
  if constexpr (!std::is_empty_v<Op>) op.fields(field);
  return fields;
}

template <class Op>
void describe_full(OpcodeInfo& info, size_t variant) {
  static_assert(sizeof(Op) <= sizeof(Uop::compute), "the fields do not fit a µop");
  Op op{};
  if constexpr (requires { op.variant; })
    info.blank.as<Op>().variant = op.variant = static_cast<Op::Variant>(variant);
  info.fields = fields_of(op, offsetof(Uop, compute));
  for (const Field& field : info.fields) {
    if (field.key == info.attribute) info.attributes.push_back(field);
  }
  info.signature = [](const Uop& uop, Signature& signature) { uop.as<Op>().signature(signature); };
  info.matches = [](const Uop& uop, check::Fit& fit) { uop.as<Op>().matches(fit); };
  info.run = [](const Uop& uop, cpu::Context& context) -> cpu::Task {
    if constexpr (std::is_void_v<decltype(run(uop.as<Op>(), context))>) {
      run(uop.as<Op>(), context);
      return {};
    } else {
      return run(uop.as<Op>(), context);
    }
  };
  if constexpr (kTakesTiles<Op>)
    info.takes = [](const Uop& uop, check::Taker& taker) { uop.as<Op>().takes(taker); };
  if constexpr (requires { &Op::omits; })
    info.omits = [](const Uop& uop, std::string_view place) { return uop.as<Op>().omits(place); };
  if constexpr (requires { &Op::bound; }) info.bound = Op::bound;
  if constexpr (requires { &Op::add; }) info.add = Op::add;
}

/// This needs nothing to link with. completed() adds the hooks, which all such operators share.
template <class Op>
void describe_short(OpcodeInfo& info) {
  static constexpr size_t kInputs = Op::kInputs.size(), kBytes = std::is_empty_v<Op> ? 0 : sizeof(Op);
  static_assert(kInputs >= 1, "an operator needs an input");
  static_assert(4 * kInputs + kBytes <= 4 * op::kWords, "the inputs and fields do not fit an instruction");
  static_assert(!kIsStore<Op> || (kInputs <= 1 + op::kMaxLinks && kBytes <= sizeof(MemoryFields::parameters)),
                "a store operator has up to two links, and two bytes of fields");
  static constexpr size_t kStart = kIsStore<Op> ? offsetof(Uop, memory.parameters)
                                                : offsetof(Uop, compute) + Applied::offset_of_word(kInputs);
  static constexpr auto kRead = [](const Uop& uop) {
    Op op{};
    std::memcpy(static_cast<void*>(&op), reinterpret_cast<const std::byte*>(&uop) + kStart, kBytes);
    return op;
  };
  static constexpr auto kWrite = [](const Op& op, Uop& uop) {
    std::memcpy(reinterpret_cast<std::byte*>(&uop) + kStart, &op, kBytes);
  };

  ShortForm form{.inputs = {Op::kInputs.begin(), Op::kInputs.end()}};
  kWrite(Op{}, form.defaults);
  form.infer = [](Uop& uop, op::Shapes inputs, DType result) {
    Op op = kRead(uop);
    const Shape shape = op.infer(inputs, result);
    kWrite(op, uop);
    return shape;
  };
  if constexpr (kIsStore<Op>) {
    info.store = [](const Uop& uop, op::Store& on) -> bool { return kRead(uop).store(on); };
  } else {
    constexpr bool kRuns = requires(Op op, op::Cpu on) { op.run(on); };
    static_assert(kTakesTiles<Op> || kRuns, "an operator needs a handler for the CPU");
    if constexpr (requires(Op op) { op.tilings(); })
      form.tilings = [](const Uop& uop) -> op::Tilings { return kRead(uop).tilings(); };
    if constexpr (requires(Op op) { requires std::is_same_v<decltype(op.results()), op::Widths>; })
      form.results = [](const Uop& uop) { return kRead(uop).results(); };
    form.footprint = [](const Uop& uop, Region piece) { return kRead(uop).footprint(piece); };
    form.reference = [](const Uop& uop, op::Matrices in, Matrix out) { kRead(uop).reference(in, out); };
    if constexpr (kTakesTiles<Op>)
      form.take = [](const Uop& uop, op::Cpu& on, const op::CpuTile& tile) { kRead(uop).run(on, tile); };
    if constexpr (kRuns) form.run = [](const Uop& uop, op::Cpu& on) { kRead(uop).run(on); };
  }
  info.attributes = fields_of(Op{}, kStart);
  info.short_form = std::make_shared<ShortForm>(std::move(form));
}

template <class... Ops>
OperatorLibrary describe(const char* name, OperatorList<Ops...> /*operators*/) {
  OperatorLibrary library{.name = name};
  const auto add = [&]<class Op>(std::type_identity<Op>) {
    static_assert(std::is_trivially_copyable_v<Op>, "an operator is the fields of an instruction");
    for (size_t variant = 0; variant < mnemonics_of<Op>().size(); ++variant) {
      OpcodeInfo& info = library.operators.emplace_back(OpcodeInfo{mnemonics_of<Op>()[variant]});
      if constexpr (kIsShort<Op>) {
        describe_short<Op>(info);
      } else {
        describe_full<Op>(info, variant);
      }
    }
  };
  (add(std::type_identity<Ops>{}), ...);
  return library;
}

}  // namespace headrace::ops
