// The costs that programs are compiled for.
#pragma once

#include <filesystem>
#include <string_view>

#include "compiler/costs.h"
#include "compiler/schedule.h"
#include "runtime/device.h"

namespace headrace::llm {

/// Of the nearest device that has a description built in.
const Costs& built_in_costs(const Device& device);

/// Reads what `headrace calibrate` wrote. Throws InputError, naming the file.
Costs read_costs(const std::filesystem::path& path);

/// From the file that $HEADRACE_MACHINE names, or else built in.
Costs costs_of(const Device& device);

Schedule read_schedule(const std::filesystem::path& path);

/// Where `headrace tune` keeps its result. It is empty if the user's cache is off.
std::filesystem::path tuned_path(const Device& device, std::string_view shape);

/// Through the user's cache, and by the schedule that it has for `shape`, unless that is of no use.
Program compile_tuned(const Graph& graph, const Device& device, const CompileOptions& options,
                      std::string_view shape, bool* is_tuned = nullptr);

}  // namespace headrace::llm
