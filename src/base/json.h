// Typed reading of untrusted JSON.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::llm {

constexpr size_t kMaxJsonBytes = 32 << 20;
constexpr uint32_t kMaxJsonDepth = 32;

/// A value in a document, or the absence of one. Asking for the wrong type or range throws an
/// InputError that names the file, the key and what was found.
class Json {
 public:
  /// The document must be an object. `source` names it in messages.
  static Json parse(std::string_view text, std::string_view source);
  static Json read(const std::filesystem::path& path);

  Json operator[](const std::string& key) const;
  std::vector<std::string> keys() const;
  /// The keys in the order that `text` has them, for a top-level member of a small document.
  std::vector<std::string> keys_as_in(std::string_view text) const;
  std::vector<Json> items() const;

  bool is_absent() const { return value_ == nullptr; }
  /// Neither absent nor null.
  bool is_given() const;
  bool is_array() const;
  bool is_object() const;
  bool is_string() const;
  /// Given, and none of false, zero, "", [] and {}.
  bool is_truthy() const;

  bool boolean() const;
  /// Any whole number, also one that is written as 20.0 or 1e4.
  int64_t integer(int64_t least, int64_t most) const;
  double number(double least, double most) const;
  std::string string() const;

  /// An integer from 1 to `most`, or `fallback` if the key is absent. A null is refused.
  uint32_t size_or(uint32_t fallback, uint32_t most) const {
    return is_absent() ? fallback : static_cast<uint32_t>(integer(1, most));
  }
  bool boolean_or(bool fallback) const { return is_given() ? boolean() : fallback; }
  double number_or(double fallback, double least, double most) const {
    return is_given() ? number(least, most) : fallback;
  }

  /// "FILE: KEY is VALUE", with a long value cut short.
  std::string describe() const;
  /// Throws InputError: "FILE: KEY is VALUE, but `objection`".
  [[noreturn]] void refuse(std::string_view objection) const;

 private:
  struct Document;

  Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string path);
  const nlohmann::json& object() const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string path_;
};

}  // namespace headrace::llm
