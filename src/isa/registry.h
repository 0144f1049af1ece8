// What is known of each opcode: the machine's own from opcodes.h, the operators of ops/list.h, and those of
// any module that has been loaded. Operators take the next free opcode, so no file stores one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "isa/cpu_task.h"
#include "isa/fields.h"
#include "isa/kernel.h"
#include "isa/operator.h"

namespace headrace {

namespace ops {
struct ShortForm;
}

struct OperatorLibrary;

/// ops/describe.h makes one from an operator's struct. A hook is null if the struct lacks that member.
struct OpcodeInfo : Mnemonic {
  /// `apply` or `store.via` for an operator of the short form, whose name comes second in the text.
  std::string_view prefix;
  std::vector<Field> fields;      // in the order of the text form
  std::vector<Field> attributes;  // those that equal the node's attributes of their names
  Uop blank;                      // with every field at its default
  std::shared_ptr<const ops::ShortForm> short_form;

  void (*signature)(const Uop&, Signature&) = nullptr;
  void (*matches)(const Uop&, check::Fit&) = nullptr;
  void (*takes)(const Uop&, check::Taker&) = nullptr;
  bool (*omits)(const Uop&, std::string_view place) = nullptr;
  uint64_t (*bound)(const Program&, const NodeDecl&) = nullptr;
  Value (*add)(ops::Call&) = nullptr;
  cpu::Task (*run)(const Uop&, cpu::Context&) = nullptr;
  bool (*store)(const Uop&, op::Store&) = nullptr;  // in place of `run`, for a store operator

  // The registry sets the rest.
  Opcode opcode{};
  Opcode kernel_opcode{};  // in its library's kernels, which number it as if no other module were loaded
  const OperatorLibrary* library = nullptr;

  bool is_built_in() const;
};

/// Operators that were built together.
struct OperatorLibrary {
  std::string name;
  std::vector<OpcodeInfo> operators;
  std::vector<Kernel> kernels;  // of a module that was built for the GPU
};

/// In ops/list.cpp.
OperatorLibrary built_in_operators();

/// Adds all of them for good, or else none and throws InputError. Any thread may call it at any time.
void register_operators(OperatorLibrary library);

/// Null if there is none such.
const OpcodeInfo* find_opcode(Opcode opcode);
const OpcodeInfo* find_operator(std::string_view name);

/// A module's operator may have the name of a built-in one, which a later release has added. It is then
/// registered as `module.NAME`. To users and in text, NAME means that one, and `headrace.NAME` the built-in.
/// These convert between the two kinds of name.
std::string_view registered_name(std::string_view written);
std::string written_name(std::string_view registered);

/// Throws InputError if there is none such.
const OpcodeInfo& info_of(Opcode opcode);
inline const OpcodeInfo& info_of(const Uop& uop) { return info_of(uop.opcode); }

/// An operator that can be added to a graph by its name. Throws InputError if there is none such.
const OpcodeInfo& operator_named(std::string_view name);

/// Of an operator that is known to exist.
Opcode opcode_of(std::string_view name);

/// In the order of their opcodes.
std::vector<const OpcodeInfo*> all_opcodes();

/// `uop` with the defaults restored in all that its fields do not cover, jumps and padding included.
Uop used_part(const Uop& uop);

/// Those of a µop's OpcodeInfo::attributes that are not zero.
Attributes attributes_of(const Uop& uop);

/// The compute µop with these fields.
Uop make_uop(std::string_view name, std::span<const std::byte> fields);

template <class Op>
std::string_view name_of_uop(const Op& fields) {
  if constexpr (requires { fields.variant; }) return Op::kMnemonics[fields.variant].name;
  return Op::kMnemonics[0].name;
}

template <class Op>
Uop make_uop(const Op& fields) {
  return make_uop(name_of_uop(fields), std::as_bytes(std::span(&fields, 1)));
}

}  // namespace headrace
