#include "ops/apply/instance.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "isa/limits.h"
#include "isa/require.h"

namespace headrace::ops {
namespace {

uint32_t bits_for(const OpcodeInfo& info, const Field& field, double value) {
  if (field.syntax == Syntax::kFloat) {
    require(std::abs(value) <= FLT_MAX, "{}: `{}` is {}; expected a finite float32", info.name, field.key,
            value);
    return bits_as<uint32_t>(static_cast<float>(value) + 0.0F);  // a node cannot say -0
  }
  const uint32_t most = UINT32_MAX >> (32 - 8 * field.bytes);
  require(value >= 0 && value <= most && value == std::trunc(value),
          "{}: `{}` is {}; expected a whole number from 0 to {}", info.name, field.key, value, most);
  return static_cast<uint32_t>(value);
}

const Field& attribute_named(const OpcodeInfo& info, std::string_view name) {
  const auto found = std::ranges::find(info.attributes, name, &Field::key);
  if (found != info.attributes.end()) return *found;
  std::vector<std::string_view> names;
  names.reserve(info.attributes.size());
  for (const Field& field : info.attributes) names.push_back(field.key);
  refuse("{}: there is no field `{}`; it has {}", info.name, name,
         names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
}

std::string call_text(const OpcodeInfo& info, op::Shapes inputs) {
  std::vector<std::string> parts;
  parts.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    parts.push_back(fmt::format("{} {}[{}, {}]", info.short_form->inputs[i], name_of(inputs[i].dtype),
                                inputs[i].rows, inputs[i].cols));
  }
  return fmt::format("{}({})", info.name, fmt::join(parts, ", "));
}

void check_need(const OpcodeInfo& info, size_t input, const op::Need& need, const Shape& shape) {
  const DType dtype = shape.dtype;
  const auto expect = [&](bool condition, std::string_view otherwise) {
    require(condition, "{}: the footprint of `{}` {}", info.name, info.short_form->inputs[input], otherwise);
  };
  const auto [row, rows, col, cols] = need.region;
  expect(rows != 0 && cols != 0, "is empty");
  expect(uint64_t{row} + rows <= shape.rows && uint64_t{col} + cols <= shape.cols, "is outside it");
  if (!need.is_streamed())
    return expect(col * bytes_of(dtype) % kGranuleBytes == 0, "does not start on 16 bytes");

  const uint64_t width = uint64_t{need.tile.cols} * bytes_of(dtype);
  expect(info.short_form->take != nullptr, "is streamed, but no handler takes tiles");
  expect(col * bytes_of(dtype) % kLineBytes == 0, "is streamed, but does not start on 128 bytes");
  expect(width != 0 && width % kLineBytes == 0, "has tiles whose width is not a multiple of 128 bytes");
  expect(need.tile.rows <= kMaxTileRows && need.tile.rows * width <= kTileBytes,
         "has tiles of over 256 rows or 16 KiB");
}

#define FIELD(name, syntax) \
  Field(#name, Syntax::syntax, {{offsetof(Uop, compute) + offsetof(Applied, name), sizeof(Applied::name)}})

void complete_compute(OpcodeInfo& info) {
  info.prefix = "apply";
  info.fields = {FIELD(out, kPlace)};
  for (size_t i = 0; i < info.short_form->inputs.size(); ++i) {
    const auto offset = static_cast<uint32_t>(offsetof(Uop, compute) + Applied::offset_of_word(i));
    info.fields.push_back({info.short_form->inputs[i], Syntax::kPlace, {{offset, sizeof(Place)}}});
  }
  info.fields.insert(info.fields.end(), {FIELD(scratch, kPlace), FIELD(row, kNumber), FIELD(rows, kNumber),
                                         FIELD(col, kNumber), FIELD(cols, kNumber)});
  info.signature = applied_signature;
  info.takes = info.short_form->take != nullptr ? applied_takes : nullptr;
  info.omits = [](const Uop& /*uop*/, std::string_view place) { return place == "scratch"; };
  info.run = run_applied;
}

#undef FIELD

void complete_store(OpcodeInfo& info) {
  constexpr uint32_t kLinks[op::kMaxLinks]{offsetof(Uop, memory.first_link),
                                           offsetof(Uop, memory.second_link)};
  info.prefix = "store.via";
  info.blank.memory = {};
  info.fields = machine_fields("region from signal flow");
  for (size_t i = 1; i < info.short_form->inputs.size(); ++i)
    info.fields.push_back({info.short_form->inputs[i], Syntax::kTensor, {{kLinks[i - 1], sizeof(uint16_t)}}});
}

}  // namespace

OperatorLibrary completed(OperatorLibrary library) {
  for (OpcodeInfo& info : library.operators) {
    if (!info.short_form) continue;
    info.store != nullptr ? complete_store(info) : complete_compute(info);
    info.fields.insert(info.fields.end(), info.attributes.begin(), info.attributes.end());
    info.matches = applied_matches;
    info.add = add_applied;
  }
  return library;
}

Instance Instance::of(const OpcodeInfo& info, const Attributes& attributes) {
  Instance instance{info.blank};
  for (const auto& [name, value] : attributes) {
    const Field& field = attribute_named(info, name);
    field.set(instance.uop, bits_for(info, field, value));
  }
  return instance;
}

Shape Instance::infer(op::Shapes inputs, DType result) {
  require(inputs.size() == form().inputs.size(), "{}: got {} inputs; expected {}", info().name, inputs.size(),
          fmt::join(form().inputs, ", "));
  try {
    for (size_t i = 0; i < (uop.is_memory() ? 1 : inputs.size()); ++i)
      require(inputs[i].dtype != DType::kI32, "expected `{}` to be bf16 or f32", form().inputs[i]);
    op::expect(result != DType::kI32, "the result to be bf16 or f32");
    const Shape shape = form().infer(uop, inputs, result);
    require(shape.dtype == result, "expected the result to be {}", name_of(shape.dtype));
    require(shape.rows >= 1 && shape.rows <= kMaxRows && shape.cols >= 1 && shape.cols <= kMaxCols,
            "a result cannot be [{}, {}]", shape.rows, shape.cols);
    op::expect(!uop.is_memory() || shape == inputs[0], "a store's result to be like its first input");
    *this = of(info(), attributes_of(uop));
    return shape;
  } catch (const InputError& error) {
    refuse("{}: {}", call_text(info(), inputs), error.what());
  }
}

op::Tilings Instance::tilings() const {
  op::Tilings tilings = form().tilings != nullptr ? form().tilings(uop) : op::Tilings(1);
  require(!tilings.empty(), "{}: it has no tiling", info().name);
  for (const auto& [rows, cols, heavy] : tilings) {
    require(rows != 0 && cols != 0 && (cols % 8 == 0 || cols == op::kWhole),
            "{}: it has a tiling of {}x{}; expected some rows, and a multiple of 8 columns", info().name,
            rows, cols);
  }
  return tilings;
}

op::Footprint Instance::footprint(const Region& piece, op::Shapes inputs) const {
  const op::Footprint footprint = form().footprint(uop, piece);
  for (size_t i = 0; i < inputs.size(); ++i) check_need(info(), i, footprint.inputs[i], inputs[i]);
  require(footprint.scratch_floats <= kMaxArenaBytes / 4, "{}: no arena holds {} floats of scratch",
          info().name, footprint.scratch_floats);
  return footprint;
}

op::Footprint Instance::footprint() const {
  const auto& own = uop.as<Applied>();
  std::array<Shape, op::kWords> inputs{};
  for (size_t i = 0; i < form().inputs.size(); ++i) inputs[i] = {own.inputs[i].dtype(), kMaxRows, kMaxCols};
  return footprint(own.piece(), std::span(inputs).first(form().inputs.size()));
}

Applied Instance::word(const Region& piece, Place out, std::span<const Place> inputs, Place scratch) const {
  Applied word{out,
               scratch,
               piece.row,
               piece.col,
               static_cast<uint16_t>(piece.rows),
               static_cast<uint16_t>(piece.cols)};
  std::ranges::copy(uop.as<Applied>().inputs, word.inputs);
  std::ranges::copy(inputs, word.inputs);
  return word;
}

std::pair<Instance, Shape> instantiate(const OpcodeInfo& info, op::Shapes inputs, const Attributes& given,
                                       DType result) {
  require(info.short_form != nullptr, "`{}` has no footprint, since it is not of the short form", info.name);
  Attributes attributes = given;
  for (const Field& field : info.attributes)
    attributes.emplace(field.key, field.value(info.short_form->defaults));
  const Instance asked = Instance::of(info, attributes);
  Instance instance = asked;
  const Shape shape = instance.infer(inputs, result);
  for (const auto& [key, value] : given) {
    const Field& field = attribute_named(info, key);
    require(field.get(asked.uop) == field.get(instance.uop), "{}: `{}` is {}; expected {}, for these inputs",
            call_text(info, inputs), key, value, field.value(instance.uop));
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

}  // namespace headrace::ops
