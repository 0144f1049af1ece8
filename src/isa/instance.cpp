#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "isa/fields.h"
#include "isa/limits.h"
#include "isa/operator.h"
#include "isa/require.h"

namespace headrace {
namespace {

uint32_t bits_for(const OperatorInfo& info, const OperatorInfo::Member& member, double value) {
  if (member.is_real) {
    require(std::abs(value) <= FLT_MAX, "{}: `{}` is {}; expected a finite float32", info.name, member.name,
            value);
    return bits_as<uint32_t>(static_cast<float>(value) + 0.0F);  // a node cannot say -0
  }
  const uint32_t most = UINT32_MAX >> (32 - 8 * member.bytes);
  require(value >= 0 && value <= most && value == std::trunc(value),
          "{}: `{}` is {}; expected a whole number from 0 to {}", info.name, member.name, value, most);
  return static_cast<uint32_t>(value);
}

const OperatorInfo::Member& member_named(const OperatorInfo& info, std::string_view name) {
  const auto found = std::ranges::find(info.members, name, &OperatorInfo::Member::name);
  if (found != info.members.end()) return *found;
  std::vector<std::string_view> names;
  names.reserve(info.members.size());
  for (const OperatorInfo::Member& member : info.members) names.push_back(member.name);
  refuse("{}: there is no field `{}`; it has {}", info.name, name,
         names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
}

std::string call_text(const OperatorInfo& info, op::Shapes inputs) {
  std::vector<std::string> parts;
  parts.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    parts.push_back(fmt::format("{} {}[{}, {}]", info.inputs[i], name_of(inputs[i].dtype), inputs[i].rows,
                                inputs[i].cols));
  }
  return fmt::format("{}({})", info.name, fmt::join(parts, ", "));
}

void check_need(const OperatorInfo& info, size_t input, const op::Need& need, const Shape& shape) {
  const DType dtype = shape.dtype;
  const auto expect = [&](bool condition, std::string_view otherwise) {
    require(condition, "{}: the footprint of `{}` {}", info.name, info.inputs[input], otherwise);
  };
  const auto [row, rows, col, cols] = need.region;
  expect(rows != 0 && cols != 0, "is empty");
  expect(uint64_t{row} + rows <= shape.rows && uint64_t{col} + cols <= shape.cols, "is outside it");
  if (!need.is_streamed())
    return expect(col * bytes_of(dtype) % kGranuleBytes == 0, "does not start on 16 bytes");

  const uint64_t width = uint64_t{need.tile.cols} * bytes_of(dtype);
  expect(info.take != nullptr, "is streamed, but no handler takes tiles");
  expect(col * bytes_of(dtype) % kLineBytes == 0, "is streamed, but does not start on 128 bytes");
  expect(width != 0 && width % kLineBytes == 0, "has tiles whose width is not a multiple of 128 bytes");
  expect(need.tile.rows <= kMaxTileRows && need.tile.rows * width <= kTileBytes,
         "has tiles of over 256 rows or 16 KiB");
}

}  // namespace

Instance Instance::of(const Uop& uop) {
  Instance instance{&operator_of(uop)};
  const auto* const from = reinterpret_cast<const std::byte*>(&uop) + parameters_offset(*instance.info);
  for (const OperatorInfo::Member& member : instance.info->members)
    std::memcpy(instance.parameters.data() + member.offset, from + member.offset, member.bytes);
  return instance;
}

Instance Instance::of(const OperatorInfo& info, const Attributes& attributes) {
  Instance instance{&info};
  for (const auto& [name, value] : attributes) {
    const OperatorInfo::Member& member = member_named(info, name);
    const uint32_t bits = bits_for(info, member, value);
    std::memcpy(instance.parameters.data() + member.offset, &bits, member.bytes);
  }
  return instance;
}

uint32_t Instance::bits(const OperatorInfo::Member& member) const {
  uint32_t bits = 0;
  std::memcpy(&bits, parameters.data() + member.offset, member.bytes);
  return bits;
}

double Instance::value(const OperatorInfo::Member& member) const {
  return member.is_real ? double{bits_as<float>(bits(member))} : bits(member);
}

Attributes Instance::attributes() const {
  Attributes attributes;
  for (const OperatorInfo::Member& member : info->members) {
    if (value(member) != 0) attributes.emplace(member.name, value(member));
  }
  return attributes;
}

Shape Instance::infer(op::Shapes inputs, DType result) {
  require(inputs.size() == info->inputs.size(), "{}: got {} inputs; expected {}", info->name, inputs.size(),
          fmt::join(info->inputs, ", "));
  try {
    for (size_t i = 0; i < (info->is_store() ? 1 : inputs.size()); ++i)
      require(inputs[i].dtype != DType::kI32, "expected `{}` to be bf16 or f32", info->inputs[i]);
    op::expect(result != DType::kI32, "the result to be bf16 or f32");
    const Shape shape = info->infer(parameters, inputs, result);
    require(shape.dtype == result, "expected the result to be {}", name_of(shape.dtype));
    require(shape.rows >= 1 && shape.rows <= kMaxRows && shape.cols >= 1 && shape.cols <= kMaxCols,
            "a result cannot be [{}, {}]", shape.rows, shape.cols);
    op::expect(!info->is_store() || shape == inputs[0], "a store's result to be like its first input");
    *this = of(*info, attributes());
    return shape;
  } catch (const InputError& error) {
    refuse("{}: {}", call_text(*info, inputs), error.what());
  }
}

op::Tilings Instance::tilings() const {
  op::Tilings tilings = info->tilings != nullptr ? info->tilings(parameters) : op::Tilings(1);
  require(!tilings.empty(), "{}: it has no tiling", info->name);
  for (const auto& [rows, cols, heavy] : tilings) {
    require(rows != 0 && cols != 0 && (cols % 8 == 0 || cols == op::kWhole),
            "{}: it has a tiling of {}x{}; expected some rows, and a multiple of 8 columns", info->name, rows,
            cols);
  }
  return tilings;
}

op::Footprint Instance::footprint(const Region& piece, op::Shapes inputs) const {
  const op::Footprint footprint = info->footprint(parameters, piece);
  for (size_t i = 0; i < inputs.size(); ++i) check_need(*info, i, footprint.inputs[i], inputs[i]);
  require(footprint.scratch_floats <= kMaxArenaBytes / 4, "{}: no arena holds {} floats of scratch",
          info->name, footprint.scratch_floats);
  return footprint;
}

op::Footprint Instance::footprint_of(const Uop& uop) {
  const Instance instance = of(uop);
  const OperatorFields word = OperatorFields::of(uop.compute);
  std::array<Shape, op::kWords> inputs{};
  for (size_t i = 0; i < instance.info->inputs.size(); ++i)
    inputs[i] = {word.input(i).dtype(), kMaxRows, kMaxCols};
  return instance.footprint(word.piece(), std::span(inputs).first(instance.info->inputs.size()));
}

OperatorFields Instance::word(const Region& piece, Place out, std::span<const Place> inputs,
                              Place scratch) const {
  OperatorFields word{.out = out,
                      .scratch = scratch,
                      .row = piece.row,
                      .col = piece.col,
                      .opcode = info->opcode,
                      .rows = static_cast<uint16_t>(piece.rows),
                      .cols = static_cast<uint16_t>(piece.cols)};
  std::memcpy(word.words, inputs.data(), inputs.size_bytes());
  std::memcpy(word.words + inputs.size(), parameters.data(), sizeof word.words - inputs.size_bytes());
  return word;
}

std::pair<Instance, Shape> instantiate(std::string_view name, op::Shapes inputs, const Attributes& given,
                                       DType result) {
  const OperatorInfo& info = operator_named(name);
  Attributes attributes = given;
  attributes.merge(Instance{&info, info.defaults}.attributes());
  const Instance asked = Instance::of(info, attributes);
  Instance instance = asked;
  const Shape shape = instance.infer(inputs, result);
  for (const auto& [key, value] : given) {
    const OperatorInfo::Member& member = member_named(info, key);
    require(asked.bits(member) == instance.bits(member), "{}: `{}` is {}; expected {}, for these inputs",
            call_text(info, inputs), key, value, instance.value(member));
  }
  return {instance, shape};
}

Region widened(const Region& piece, const op::Tiling& tiling, const Shape& shape) {
  const auto end = [](uint64_t own, uint64_t step, uint64_t size) {
    return static_cast<uint32_t>(std::min(round_up(own, step), size));
  };
  const uint32_t row = piece.row / tiling.rows * tiling.rows, col = piece.col / tiling.cols * tiling.cols;
  return {row, end(uint64_t{piece.row} + piece.rows, tiling.rows, shape.rows) - row, col,
          end(uint64_t{piece.col} + piece.cols, tiling.cols, shape.cols) - col};
}

}  // namespace headrace
