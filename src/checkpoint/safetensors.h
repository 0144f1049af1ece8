// The safetensors format: the header's length in 8 bytes, a JSON header, and the tensors end to end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/input_file.h"

namespace headrace::llm {

constexpr size_t kMaxRank = 8;

enum class StoredType : uint8_t { kBf16, kF16, kF32 };

constexpr size_t bytes_of(StoredType type) { return type == StoredType::kF32 ? 4 : 2; }

struct StoredTensor {
  StoredType type = StoredType::kBf16;
  std::vector<uint64_t> shape;
  uint64_t offset = 0, bytes = 0;  // within the file, at any alignment
};

/// Reads the header. Throws InputError unless the tensors have their shapes' sizes and fill the file.
std::map<std::string, StoredTensor> read_safetensors(const InputFile& file);

/// All elements of a tensor, exactly.
std::vector<float> read_floats(const InputFile& file, const StoredTensor& tensor);

/// Rounds stored elements to nearest even. `data` holds out.size() of them.
void narrow_to_bf16(StoredType type, std::span<const std::byte> data, std::span<uint16_t> out);

}  // namespace headrace::llm
