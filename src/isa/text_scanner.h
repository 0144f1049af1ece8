// The reader of all line-based text: programs, machine descriptions and schedules.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "isa/encoding.h"
#include "isa/fields.h"
#include "isa/limits.h"
#include "isa/require.h"

namespace headrace {

/// The tokens of one line, between any two of which blanks may stand. Every reader throws InputError, saying
/// what it expected and what it found.
class Scanner {
 public:
  explicit Scanner(std::string_view line) : rest_(line.substr(0, line.find('#'))) { skip(0); }

  bool done() const { return rest_.empty(); }
  std::string_view rest() const { return rest_.substr(0, rest_.find_last_not_of(kBlanks) + 1); }
  bool sees(std::string_view token) const { return rest_.starts_with(token); }

  bool accept(std::string_view token) {
    const bool found = sees(token);
    if (found) skip(token.size());
    return found;
  }

  void expect(std::string_view token) {
    if (!accept(token)) expected(fmt::format("`{}`", token));
  }

  std::string_view name(std::string_view what) {
    if (done() || !starts_name(rest_[0])) expected(what);
    const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, continues_name));
    require(word.size() <= kMaxNameLength, "a name has {} characters; the limit is {}", word.size(),
            kMaxNameLength);
    skip(word.size());
    return word;
  }

  template <class T = uint32_t>
  T number(T most = std::numeric_limits<T>::max()) {
    const auto value = read<uint64_t>("a number");
    require(value <= static_cast<uint64_t>(most), "{} is too large here; the limit is {}", value, most);
    return static_cast<T>(value);
  }

  float real() { return read<float>("a float32 number"); }

  /// A whole number exactly, and any other as a float32.
  double whole_or_real() {
    Scanner ahead = *this;
    const auto exact = ahead.read<double>("a number");
    const float rounded = real();
    return exact == std::trunc(exact) ? exact : rounded;
  }

  uint8_t reg() {
    if (!accept_register_prefix()) expected("a register");
    const auto index = number();
    require(index < kRegisters, "there is no register r{}; the last is r{}", index, kRegisters - 1);
    return static_cast<uint8_t>(index);
  }

  Encoding encoding() {
    const std::string_view given = name("an encoding");
    const auto* const found = std::ranges::find(kEncodings, given, &EncodingInfo::name);
    require(found != kEncodings.end(), "`{}` is not an encoding", given);
    return static_cast<Encoding>(found - kEncodings.begin());
  }

  DType dtype() {
    for (const DType dtype : {DType::kBf16, DType::kF32, DType::kI32, DType::kFp8}) {
      if (accept(name_of(dtype))) return dtype;
    }
    expected("bf16, f32, i32 or fp8");
  }

  /// The number of subscripts up to the next `]`.
  size_t subscripts() const { return 1 + std::ranges::count(rest_.substr(0, rest_.find(']')), ','); }

  [[noreturn]] void expected(std::string_view what) const {
    if (done()) refuse("expected {}, found the end of the line", what);
    // The file may be anything at all, and the message must stay short and printable.
    constexpr size_t kQuoted = 24;
    std::string found;
    for (const char c : rest_.substr(0, std::min(kQuoted, rest_.find_first_of(kBlanks)))) {
      found += c > ' ' && c <= '~' ? std::string(1, c) : fmt::format("\\x{:02x}", static_cast<uint8_t>(c));
    }
    refuse("expected {}, found `{}`", what, found);
  }

 private:
  static constexpr std::string_view kBlanks = " \t\r";

  void skip(size_t characters) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kBlanks, characters), rest_.size()));
  }

  bool accept_register_prefix() {
    return rest_.size() > 1 && rest_[1] >= '0' && rest_[1] <= '9' && accept("r");
  }

  template <class T>
  T read(std::string_view what) {
    T value{};
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc{}) expected(what);
    skip(end - rest_.data());
    return value;
  }

  std::string_view rest_;
};

/// A kind of file whose first line is `MAGIC VERSION`. Each version only adds to the one before.
struct TextFormat {
  std::string_view magic;
  uint32_t version = 1;
  std::string_view noun;  // for messages
  std::string_view line_ends = "\n";

  std::string first_line() const { return fmt::format("{} {}\n", magic, version); }

  /// Checks the first line, and calls `read(Scanner&)` for each later one that is not blank. `line_number` is
  /// kept at the line in hand, for the caller's messages.
  void read_lines(std::string_view text, uint32_t& line_number, auto read) const {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
    line_number = 0;
    for (size_t start = 0; start <= text.size();) {
      const size_t end = std::min(text.find_first_of(line_ends, start), text.size());
      Scanner line(text.substr(start, end - start));
      start = end + (text.substr(end).starts_with("\r\n") ? 2 : 1);
      if (++line_number == 1) {
        if (!line.accept(magic)) line.expected(fmt::format("`{} {}`", magic, version));
        const uint32_t stated = line.number();
        require(stated >= 1 && stated <= version,
                "this is a version {} {}, and only versions 1 to {} can be read", stated, noun, version);
      } else if (!line.done()) {
        read(line);
      }
      if (!line.done()) line.expected("the end of the line");
    }
  }
};

constexpr TextFormat kProgramFormat{"headrace-program", 6, "program"};

}  // namespace headrace
