#include "runtime/rig.h"

#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <numeric>

#include "headrace/error.h"
#include "isa/text.h"

namespace headrace {
namespace {

uint32_t encode(DType dtype, float value) {
  if (dtype == DType::kBf16) return to_bf16(value);
  return dtype == DType::kF32 ? std::bit_cast<uint32_t>(value) : static_cast<int32_t>(value);
}

float decode(DType dtype, uint32_t bits) {
  if (dtype == DType::kBf16) return from_bf16(bits);
  return dtype == DType::kF32 ? std::bit_cast<float>(bits) : static_cast<float>(static_cast<int32_t>(bits));
}

}  // namespace

Values ramp(size_t count, float first) {
  Values values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

Program program_of(std::string_view body) {
  return parse_program("headrace-program 3\n" + std::string(body), "test");
}

Rig::Rig(Device& device, const Program& program, const RigOptions& options) {
  for (const TensorDecl& tensor : program.tensors) {
    if (tensor.role == Role::kInput)
      bindings_[tensor.name] = device.allocate(tensor.layout, Residence::kDevice);
    if (tensor.role == Role::kOutput)
      bindings_[tensor.name] = device.allocate(tensor.layout, options.outputs);
  }
  executable_ =
      device.load(program, bindings_, {.deadline = options.deadline, .trace_events = options.trace_events});
}

Buffer& Rig::buffer(std::string_view name) { return *bindings_.at(std::string(name)); }

void Rig::write(std::string_view name, const Values& values, uint64_t first_row) {
  const DType dtype = buffer(name).layout().dtype;
  std::vector<std::byte> bytes(values.size() * bytes_of(dtype));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = encode(dtype, values[i]);
    std::memcpy(&bytes[i * bytes_of(dtype)], &bits, bytes_of(dtype));
  }
  buffer(name).write(first_row, bytes);
}

Values Rig::read(std::string_view name, uint64_t first_row, uint64_t rows) {
  const DType dtype = buffer(name).layout().dtype;
  Values values(rows * buffer(name).layout().cols);
  std::vector<std::byte> bytes(values.size() * bytes_of(dtype));
  buffer(name).read(first_row, bytes);
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * bytes_of(dtype)], bytes_of(dtype));
    values[i] = decode(dtype, bits);
  }
  return values;
}

std::string Rig::failure(uint32_t steps) {
  try {
    executable_->run(steps);
  } catch (const DeviceError& error) {
    return error.what();
  }
  ADD_FAILURE() << "the program ran to its end";
  return {};
}

}  // namespace headrace
