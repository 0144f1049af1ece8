// What control µops do. Every control unit of both back ends runs this code.
#pragma once

#include <cstdint>

#include "isa/uop.h"

namespace headrace {

HEADRACE_PORTABLE int32_t wrapping_add(int32_t a, int32_t b) {
  return static_cast<int32_t>(static_cast<uint32_t>(a) + static_cast<uint32_t>(b));
}

HEADRACE_PORTABLE bool holds(int32_t a, Compare compare, int32_t b) {
  switch (compare) {
    case Compare::kEq: return a == b;
    case Compare::kNe: return a != b;
    case Compare::kLt: return a < b;
    case Compare::kLe: return a <= b;
    case Compare::kGt: return a > b;
    default: return a >= b;
  }
}

HEADRACE_PORTABLE int32_t arithmetic(Opcode opcode, int32_t a, int32_t b) {
  switch (opcode) {
    case Opcode::kIadd: return wrapping_add(a, b);
    case Opcode::kIsub: return static_cast<int32_t>(int64_t{a} - b);
    case Opcode::kImul: return static_cast<int32_t>(int64_t{a} * b);
    case Opcode::kIdiv: return b == 0 || (a == INT32_MIN && b == -1) ? 0 : a / b;
    case Opcode::kImin: return a < b ? a : b;
    default: return a > b ? a : b;
  }
}

/// Runs any control µop but `read` and `claim`, and returns the distance to the next µop.
/// `Registers` has get(index) and set(index, value).
template <class Registers>
HEADRACE_PORTABLE int32_t run_control(Opcode opcode, const ControlFields& fields, Registers& registers) {
  const int32_t operand = wrapping_add(registers.get(fields.reg), fields.immediate);
  switch (opcode) {
    case Opcode::kLoop: {
      registers.set(fields.dst, 0);
      return operand > 0 ? 1 : fields.jump + 1;
    }
    case Opcode::kEnd: {
      const int32_t count = wrapping_add(registers.get(fields.dst), 1);
      registers.set(fields.dst, count);
      return count < operand ? fields.jump + 1 : 1;
    }
    case Opcode::kContinueIf:
      return holds(registers.get(fields.src), fields.compare, operand) ? fields.jump : 1;
    default: {
      registers.set(fields.dst, arithmetic(opcode, registers.get(fields.src), operand));
      return 1;
    }
  }
}

}  // namespace headrace
