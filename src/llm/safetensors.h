// The safetensors format: the header's length in 8 bytes, a JSON header, and the tensors end to end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::llm {

constexpr size_t kMaxRank = 8;

enum class StoredType : uint8_t { kBf16, kF16, kF32 };

constexpr size_t bytes_of(StoredType type) { return type == StoredType::kF32 ? 4 : 2; }

struct StoredTensor {
  StoredType type = StoredType::kBf16;
  std::vector<uint64_t> shape;
  std::span<const std::byte> data;  // within the file, at any alignment
};

/// Throws InputError, naming `source`, unless the tensors have their shapes' sizes and fill the file.
std::map<std::string, StoredTensor> parse_safetensors(std::span<const std::byte> file,
                                                      std::string_view source);

/// Element `index` of a tensor, exactly.
float value_at(const StoredTensor& tensor, size_t index);

/// Rounds stored elements to nearest even. `data` holds out.size() of them.
void narrow_to_bf16(StoredType type, std::span<const std::byte> data, std::span<uint16_t> out);

}  // namespace headrace::llm
