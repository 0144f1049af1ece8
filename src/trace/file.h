// A trace file: JSON with slices and arrows for Perfetto in `traceEvents`, and the Recording that they were
// drawn from in `metadata`. Only the latter is read back, so the drawing can change within a version.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "runtime/device.h"
#include "trace/timeline.h"

namespace headrace::trace {

constexpr std::string_view kFileMagic = "headrace-trace";
constexpr uint32_t kFileVersion = 1;

/// A unit's events are one flat list, with these numbers for each: pc, plane, row, col, entries, the time
/// from the previous finish (or zero) to issue, from issue to ready, from ready to finish, and stalled.
constexpr size_t kNumbersPerEvent = 9;

std::string write_file(const Timeline& timeline);

/// The file of the latest step of `executable`, which runs `program`, or nothing if no step was traced.
/// Measures the device's read ceiling.
std::string capture(Device& device, const Program& program, Executable& executable);

/// Throws InputError, with a message that starts with `source`.
std::unique_ptr<Timeline> read_file(std::string_view text, std::string_view source);

}  // namespace headrace::trace
