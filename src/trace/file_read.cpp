#include <algorithm>
#include <nlohmann/json.hpp>

#include "isa/require.h"
#include "isa/text.h"
#include "trace/file.h"

namespace headrace::trace {
namespace {

using nlohmann::json;

/// Sanitises untrusted text, which goes to a terminal or into a picture.
std::string printable(std::string text) {
  constexpr size_t kMaxLength = 200;
  text.resize(std::min(text.size(), kMaxLength));
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

/// Checks the syntax of all, but keeps only the metadata.
json parse(std::string_view text) {
  static constexpr int kMaxDepth = 64;
  const auto keep = [](int depth, json::parse_event_t event, const json& value) {
    require(depth <= kMaxDepth, "JSON is nested deeper than the limit of {}", kMaxDepth);
    return depth != 1 || event != json::parse_event_t::key || value == "metadata";
  };
  const size_t first = text.find_first_not_of(" \t\r\n\xEF\xBB\xBF");  // and a byte-order mark
  require(first != std::string_view::npos, "the file is empty");
  require(text[first] == '{', "not a Headrace trace, which is a JSON object");
  try {
    return json::parse(text, keep);
  } catch (const json::exception& error) {
    const std::string what = error.what();  // "[the library's error code] what and where"
    refuse("damaged or cut short:{}", printable(what.substr(what.find(']') + 1)));
  }
}

const json& member(const json& metadata, const char* key, bool (json::*has_type)() const noexcept,
                   const char* type) {
  const auto found = metadata.find(key);
  require(found != metadata.end() && ((*found).*has_type)(), "metadata.{} must be {}", key, type);
  return *found;
}

uint64_t natural(const json& metadata, const char* key) {
  return member(metadata, key, &json::is_number_unsigned, "a whole number").get<uint64_t>();
}

const std::string& text_of(const json& metadata, const char* key) {
  return member(metadata, key, &json::is_string, "a string").get_ref<const std::string&>();
}

std::vector<TraceEvent> events_of(const json& numbers, size_t unit, uint64_t step) {
  const auto is_word = [](const json& number) {
    return number.is_number_unsigned() && number.get<uint64_t>() <= UINT32_MAX;
  };
  require(
      numbers.is_array() && numbers.size() % kNumbersPerEvent == 0 && std::ranges::all_of(numbers, is_word),
      "metadata.units[{}] must be a list with {} unsigned 32-bit numbers for each event", unit,
      kNumbersPerEvent);
  std::vector<TraceEvent> events;
  uint32_t time = 0;
  for (size_t i = 0; i < numbers.size();) {
    const auto next = [&] { return numbers[i++].get<uint32_t>(); };
    TraceEvent& event = events.emplace_back();
    event.step = static_cast<uint32_t>(step);
    for (uint32_t* field : {&event.pc, &event.plane, &event.row, &event.col, &event.entries}) *field = next();
    for (uint32_t* field : {&event.issue, &event.ready, &event.finish}) *field = time += next();
    event.stalled = next();
  }
  return events;
}

Recording recording_of(const json& root) {
  const auto found = root.find("metadata");
  require(found != root.end() && found->contains("format") && found->at("format") == std::string(kFileMagic),
          "not a Headrace trace: metadata.format is not \"{}\"", kFileMagic);
  const json& metadata = *found;
  const uint64_t version = natural(metadata, "version");
  require(version == kFileVersion, "the trace has version {}, but this Headrace reads version {}", version,
          kFileVersion);

  Recording recording;
  recording.device = printable(text_of(metadata, "device"));
  recording.read_ceiling = member(metadata, "read_ceiling_gb_s", &json::is_number, "a number").get<double>();
  require(recording.read_ceiling > 0, "metadata.read_ceiling_gb_s must be above 0");
  recording.program = parse_program(text_of(metadata, "program"), "metadata.program");
  StepTrace& step = recording.step;
  step.step = natural(metadata, "step");
  step.truncated = member(metadata, "truncated", &json::is_boolean, "true or false").get<bool>();
  for (const json& numbers : member(metadata, "units", &json::is_array, "a list")) {
    step.units.push_back(events_of(numbers, step.units.size(), step.step));
  }
  return recording;
}

}  // namespace

std::unique_ptr<Timeline> read_file(std::string_view text, std::string_view source) {
  try {
    return std::make_unique<Timeline>(recording_of(parse(text)));
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

}  // namespace headrace::trace
