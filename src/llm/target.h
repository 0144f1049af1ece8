// The costs that programs are compiled for.
#pragma once

#include <filesystem>

#include "compiler/costs.h"
#include "runtime/device.h"

namespace headrace::llm {

/// Of the nearest device that has a description built in.
const Costs& built_in_costs(const Device& device);

/// Reads what `headrace calibrate` wrote. Throws InputError, naming the file.
Costs read_costs(const std::filesystem::path& path);

/// From the file that $HEADRACE_MACHINE names, or else built in.
Costs costs_of(const Device& device);

}  // namespace headrace::llm
