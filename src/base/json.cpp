#include "base/json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/input_file.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

constexpr size_t kMaxQuoted = 60;
constexpr size_t kMaxParserMessage = 200;

/// Measured before parsing, since the library sets no limit and prints values recursively.
int64_t depth_of(std::string_view text) {
  int64_t depth = 0;
  int64_t deepest = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == '[' || c == '{') {
      deepest = std::max(deepest, ++depth);
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return deepest;
}

/// A message may quote a broken file, and must still be one short line of text.
std::string printable(std::string text, size_t most) {
  if (text.size() > most) text.replace(most, std::string::npos, "...");
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

/// JSON has one kind of number, so 20, 20.0 and 2e1 are the same. From 2^53 on, a double may have been
/// rounded.
std::optional<int64_t> whole_number(const nlohmann::json& value) {
  if (value.is_number_float()) {
    const auto real = value.get<double>();
    if (std::trunc(real) != real || std::abs(real) >= 0x1p53) return std::nullopt;
    return static_cast<int64_t>(real);
  }
  if (!value.is_number() || (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())))
    return std::nullopt;
  return value.get<int64_t>();
}

}  // namespace

struct Json::Document {
  std::string source;
  nlohmann::json root;
};

Json::Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string path)
    : document_(std::move(document)), value_(value), path_(std::move(path)) {}

Json Json::parse(std::string_view text, std::string_view source) {
  require(text.size() <= kMaxJsonBytes, "{}: has {} bytes of JSON, but the limit is {}", source, text.size(),
          kMaxJsonBytes);
  require(depth_of(text) <= kMaxJsonDepth, "{}: JSON is nested deeper than the limit of {}", source,
          kMaxJsonDepth);
  const auto document = std::make_shared<Document>();
  document->source = source;
  try {
    document->root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    const std::string what = error.what();  // "[the library's error code] what and where"
    headrace::refuse("{}: invalid JSON:{}", source,
                     printable(what.substr(what.find(']') + 1), kMaxParserMessage));
  }
  require(document->root.is_object(), "{}: must hold a JSON object", source);
  return {document, &document->root, ""};
}

Json Json::read(const std::filesystem::path& path) { return parse(read_text(path), path.string()); }

const nlohmann::json& Json::object() const {
  if (!is_object()) refuse("it must be an object");
  return *value_;
}

Json Json::operator[](const std::string& key) const {
  const auto found = object().find(key);
  return {document_, found == value_->end() ? nullptr : &*found, path_.empty() ? key : path_ + "." + key};
}

std::vector<std::string> Json::keys() const {
  std::vector<std::string> keys;
  for (const auto& member : object().items()) keys.push_back(member.key());
  return keys;
}

std::vector<std::string> Json::keys_as_in(std::string_view text) const {
  const nlohmann::json& members = object();
  std::vector<std::string> keys;
  bool is_inside = false;
  std::ignore = nlohmann::json::parse(text, [&](int depth, nlohmann::json::parse_event_t event, auto& value) {
    if (event != nlohmann::json::parse_event_t::key) return true;
    if (depth == 1) is_inside = value == path_;
    if (depth == 2 && is_inside) keys.push_back(value);
    return true;
  });
  std::erase_if(keys, [&](const std::string& key) { return !members.contains(key); });
  return keys;
}

std::vector<Json> Json::items() const {
  constexpr size_t kMaxItems = 4096;
  if (!is_array()) refuse("it must be a list");
  if (value_->size() > kMaxItems) refuse(fmt::format("the limit is {} items", kMaxItems));
  const std::string path = printable(path_, kMaxParserMessage);
  std::vector<Json> items;
  for (const auto& item : *value_)
    items.push_back({document_, &item, fmt::format("{}[{}]", path, items.size())});
  return items;
}

bool Json::is_given() const { return !is_absent() && !value_->is_null(); }
bool Json::is_array() const { return !is_absent() && value_->is_array(); }
bool Json::is_object() const { return !is_absent() && value_->is_object(); }
bool Json::is_string() const { return !is_absent() && value_->is_string(); }

bool Json::is_truthy() const {
  if (!is_given()) return false;
  if (value_->is_boolean()) return value_->get<bool>();
  if (value_->is_number()) return value_->get<double>() != 0;
  return value_->is_string() ? !string().empty() : !value_->empty();
}

bool Json::boolean() const {
  if (is_absent() || !value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

int64_t Json::integer(int64_t least, int64_t most) const {
  const std::optional<int64_t> whole = is_absent() ? std::nullopt : whole_number(*value_);
  if (!whole || *whole < least || *whole > most)
    refuse(fmt::format("it must be an integer from {} to {}", least, most));
  return *whole;
}

double Json::number(double least, double most) const {
  if (is_absent() || !value_->is_number() || value_->get<double>() < least || value_->get<double>() > most) {
    refuse(fmt::format("it must be a number from {:g} to {:g}", least, most));
  }
  return value_->get<double>();
}

std::string Json::string() const {
  if (is_absent() || !value_->is_string()) refuse("it must be a string");
  return value_->get<std::string>();
}

std::string Json::describe() const {
  return fmt::format("{}: {} is {}", document_->source, printable(path_, kMaxParserMessage),
                     is_absent() ? "absent" : printable(value_->dump(), kMaxQuoted));
}

void Json::refuse(std::string_view objection) const { headrace::refuse("{}, but {}", describe(), objection); }

}  // namespace headrace::llm
