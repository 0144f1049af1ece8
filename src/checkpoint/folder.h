// The files of a model's or an adapter's folder.
#pragma once

#include <filesystem>
#include <string_view>

namespace headrace::llm {

constexpr std::string_view kConfigFile = "config.json";
constexpr std::string_view kWeightsFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
constexpr std::string_view kAdapterWeightsFile = "adapter_model.safetensors";

/// The path of a file that a model needs. If the folder lacks it, throws an InputError that says what the
/// folder holds in its place and how to go on.
std::filesystem::path model_file(const std::filesystem::path& folder, std::string_view name);

/// Likewise for an adapter. It looks at names only, and follows no link in the folder.
std::filesystem::path adapter_file(const std::filesystem::path& folder, std::string_view name);

}  // namespace headrace::llm
