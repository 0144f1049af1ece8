#include "llm/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "isa/require.h"
#include "isa/scalar.h"
#include "llm/json.h"

namespace headrace::llm {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

template <class T>
T element(std::span<const std::byte> data, size_t index) {
  T value;
  std::memcpy(&value, data.data() + index * sizeof(T), sizeof(T));
  return value;
}

float from_f16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude < 0x0400) {  // subnormal
    return bits_as<float>(sign | bits_as<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const uint32_t exponent_shift = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return bits_as<float>(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

StoredType type_of(const Json& dtype) {
  const std::string name = dtype.string();
  if (name == "BF16") return StoredType::kBf16;
  if (name == "F16") return StoredType::kF16;
  if (name == "F32") return StoredType::kF32;
  dtype.refuse("the supported types are BF16, F16 and F32");
}

StoredTensor parse_tensor(const Json& entry, std::span<const std::byte> data) {
  StoredTensor tensor{.type = type_of(entry["dtype"])};
  const Json shape = entry["shape"];
  uint64_t bytes = bytes_of(tensor.type);
  for (const Json& dimension : shape.items()) {
    tensor.shape.push_back(static_cast<uint64_t>(dimension.integer(0, UINT32_MAX)));
    if (__builtin_mul_overflow(bytes, tensor.shape.back(), &bytes)) shape.refuse("its size exceeds 64 bits");
  }
  if (tensor.shape.size() > kMaxRank) shape.refuse(fmt::format("the limit is {} dimensions", kMaxRank));

  const Json offsets = entry["data_offsets"];
  const std::vector<Json> ends = offsets.items();
  if (ends.size() != 2) offsets.refuse("it must hold a start and an end");
  const auto start = static_cast<uint64_t>(ends[0].integer(0, INT64_MAX));
  const auto end = static_cast<uint64_t>(ends[1].integer(0, INT64_MAX));
  if (end < start || end - start != bytes) offsets.refuse(fmt::format("the shape takes {} bytes", bytes));
  if (end > data.size()) {
    offsets.refuse(fmt::format("the file is cut short after {} bytes of data", data.size()));
  }
  tensor.data = data.subspan(start, bytes);
  return tensor;
}

void require_end_to_end(const std::map<std::string, StoredTensor>& tensors, std::span<const std::byte> data,
                        std::string_view source) {
  std::vector<std::tuple<const std::byte*, size_t, std::string_view>> extents;
  extents.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors)
    extents.emplace_back(tensor.data.data(), tensor.data.size(), name);
  std::ranges::sort(extents);

  const std::byte* end = data.data();
  std::string_view previous;
  for (const auto& [start, size, name] : extents) {
    require(start >= end, "{}: tensors {} and {} overlap", source, previous, name);
    require(start == end, "{}: {} bytes before tensor {} belong to no tensor", source, start - end, name);
    end = start + size;
    previous = name;
  }
  const ptrdiff_t rest = data.data() + data.size() - end;
  require(rest == 0, "{}: the last {} bytes belong to no tensor", source, rest);
}

}  // namespace

std::map<std::string, StoredTensor> parse_safetensors(std::span<const std::byte> file,
                                                      std::string_view source) {
  require(file.size() >= sizeof(uint64_t), "{}: is cut short after {} bytes", source, file.size());
  const auto header_bytes = element<uint64_t>(file, 0);
  const std::span<const std::byte> rest = file.subspan(sizeof(uint64_t));
  require(header_bytes <= kMaxJsonBytes,
          "{}: is not a safetensors file, or its header of {} bytes exceeds the limit of {}", source,
          header_bytes, kMaxJsonBytes);
  require(header_bytes <= rest.size(), "{}: is cut short inside its header of {} bytes", source,
          header_bytes);

  const Json header = Json::parse({reinterpret_cast<const char*>(rest.data()), header_bytes}, source);
  const std::span<const std::byte> data = rest.subspan(header_bytes);
  std::map<std::string, StoredTensor> tensors;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__") tensors[name] = parse_tensor(header[name], data);
  }
  require_end_to_end(tensors, data, source);
  return tensors;
}

float value_at(const StoredTensor& tensor, size_t index) {
  if (tensor.type == StoredType::kF32) return element<float>(tensor.data, index);
  const auto bits = element<uint16_t>(tensor.data, index);
  return tensor.type == StoredType::kF16 ? from_f16(bits) : from_bf16(bits);
}

void narrow_to_bf16(StoredType type, std::span<const std::byte> data, std::span<uint16_t> out) {
  ensure(data.size() == out.size() * bytes_of(type), "each stored element has a place");
  switch (type) {
    case StoredType::kBf16: std::ranges::copy(data, std::as_writable_bytes(out).begin()); break;
    case StoredType::kF16:
      for (size_t i = 0; i < out.size(); ++i) out[i] = to_bf16(from_f16(element<uint16_t>(data, i)));
      break;
    case StoredType::kF32:
      for (size_t i = 0; i < out.size(); ++i) out[i] = to_bf16(element<float>(data, i));
      break;
  }
}

}  // namespace headrace::llm
