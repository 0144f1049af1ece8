// The costs that programs are compiled for.
#pragma once

#include <filesystem>
#include <string_view>

#include "compiler/costs.h"
#include "compiler/schedule.h"
#include "runtime/device.h"

namespace headrace::llm {

/// The costs of the most similar device that has a built-in description.
const Costs& built_in_costs(const Device& device);

/// Reads what `headrace calibrate` wrote. Throws InputError, naming the file.
Costs read_costs(const std::filesystem::path& path);

/// The costs from the file that $HEADRACE_MACHINE names, or else built in.
Costs costs_of(const Device& device);

Schedule read_schedule(const std::filesystem::path& path);

/// Where `headrace tune` keeps its result. It is empty if the user's cache is off.
std::filesystem::path tuned_path(const Device& device, std::string_view key);

/// Compiles through the user's cache, with the schedule that was tuned for `key`, if that still compiles.
Program compile_tuned(const Graph& graph, const Device& device, const CompileOptions& options,
                      std::string_view key, bool* is_tuned = nullptr);

}  // namespace headrace::llm
