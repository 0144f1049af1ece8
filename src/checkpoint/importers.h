// The formats in which checkpoints store a matrix.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/stored_matrix.h"
#include "checkpoint/weight.h"

namespace headrace::llm {

/// Whether there are values for the slice, plain or quantised.
bool is_stored(const Slice& slice, const TensorIndex& tensors, Method method);

/// The matrix that has a stored slice, going by the headers of its tensors. Adds their names to `used`.
/// Throws InputError, naming the tensor, if one is missing, or has a type or a shape that the config does not
/// imply.
StoredMatrix import_matrix(const Slice& slice, const TensorIndex& tensors, const Quantisation& quantisation,
                           std::set<std::string>& used);

/// Whether a tensor of this name serves only to quantise activations or the KV cache.
bool is_for_activations(std::string_view name);

}  // namespace headrace::llm
