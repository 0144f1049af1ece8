#include "checkpoint/folder.h"

#include <fnmatch.h>

#include <set>
#include <span>
#include <string>
#include <system_error>

#include "base/input_file.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

/// A file that explains why another is missing.
struct Clue {
  std::string_view missing;  // empty: any file
  const char* found;         // a glob
  std::string_view advice;
};

constexpr std::string_view kOtherFormat =
    "is in a format that is not supported; use the model's Hugging Face release, with config.json and "
    "safetensors";

// The first clue that is found counts.
constexpr Clue kModelClues[] = {
    {"", "adapter_config.json",
     "belongs to a LoRA adapter; give its base_model_name_or_path as the model, and this folder as the "
     "adapter (--lora)"},
    {kWeightsFile, "model-*-of-*.safetensors",
     "is a shard; fetch model.safetensors.index.json, which lists them"},
    {kWeightsFile, "pytorch_model*.bin",
     "is a pickle, which is not read; convert it with transformers: "
     "AutoModelForCausalLM.from_pretrained(FOLDER, dtype='auto').save_pretrained(FOLDER)"},
    {"", "*.gguf", kOtherFormat},
    {"", "consolidated*", kOtherFormat},
    {"", "*.onnx", kOtherFormat},
    {kWeightsFile, "*.safetensors", "has another name; rename it if it holds all of the model's weights"},
    {kConfigFile, "snapshots",
     "belongs to the hub's cache; give a folder inside it, or the model's hub name"},
};

constexpr Clue kAdapterClues[] = {
    {kAdapterWeightsFile, "adapter_model.bin",
     "is a pickle, which is not read; load the adapter with PEFT, whose save_pretrained writes safetensors"},
    {kAdapterConfigFile, "config.json",
     "belongs to a whole model; give this folder as the model, not as an adapter"},
    {"", "*.gguf", "is in a format that is not supported; use the adapter as PEFT saved it"},
};

std::filesystem::path file_in(const std::filesystem::path& folder, std::string_view name,
                              std::string_view config_file, std::span<const Clue> clues) {
  std::error_code error;
  require(!is_regular_file(folder, error), "{}: is a file; give the folder that holds {}", folder.string(),
          config_file);
  const std::filesystem::path path = folder / name;
  if (is_present(path)) return path;
  std::set<std::string> names;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end; entry.increment(error))
    names.insert(entry->path().filename().string());
  for (const Clue& clue : clues) {
    if (!clue.missing.empty() && clue.missing != name) continue;
    for (const std::string& found : names) {
      require(fnmatch(clue.found, found.c_str(), 0) != 0, "{}: is missing, and {} beside it {}",
              path.string(), found, clue.advice);
    }
  }
  require(name != kWeightsFile, "{}: has neither {} nor {}", folder.string(), kWeightsFile, kIndexFile);
  return path;  // opening it gives the system's reason
}

}  // namespace

std::filesystem::path model_file(const std::filesystem::path& folder, std::string_view name) {
  std::error_code error;
  require(folder.extension() != ".gguf" || !is_regular_file(folder, error), "{}: {}", folder.string(),
          kOtherFormat);
  return file_in(folder, name, kConfigFile, kModelClues);
}

std::filesystem::path adapter_file(const std::filesystem::path& folder, std::string_view name) {
  return file_in(folder, name, kAdapterConfigFile, kAdapterClues);
}

}  // namespace headrace::llm
