#include "checkpoint/settings.h"

#include <type_traits>

#include "isa/require.h"

namespace headrace::llm {
namespace {

template <class Number>
  requires std::is_arithmetic_v<Number>
void require_value(const Setting& setting, Number value, uint32_t /*vocab*/) {
  // In the value's own precision, or else 0.01F would be below 0.01.
  using Bound = std::conditional_t<std::is_floating_point_v<Number>, Number, double>;
  require(value >= static_cast<Bound>(setting.least) && value <= static_cast<Bound>(setting.most),
          "{} is {}, but it must be from {} to {}", setting.name, value, setting.least, setting.most);
}

void require_token(const Setting& setting, int32_t token, uint32_t vocab) {
  require(token >= 0 && static_cast<uint32_t>(token) < vocab,
          "{} has token id {}, which is outside the vocabulary (vocab_size is {})", setting.name, token,
          vocab);
}

void require_value(const Setting& setting, const TokenIds& tokens, uint32_t vocab) {
  for (const int32_t token : tokens) require_token(setting, token, vocab);
}

void require_value(const Setting& setting, const LogitBias& biases, uint32_t vocab) {
  for (const auto& [token, bias] : biases) {
    require_token(setting, token, vocab);
    require_value(setting, bias, vocab);
  }
}

}  // namespace

void require_in_range(const GenerateOptions& options, uint32_t vocab) {
  for_each_setting([&]<class Value>(const Setting& setting, Value GenerateOptions::* member) {
    if constexpr (!std::is_same_v<Value, bool>) {
      if (const Value& value = options.*member) require_value(setting, *value, vocab);
    }
  });
}

void fill_in(GenerateOptions& options, const GenerateOptions& defaults) {
  for_each_setting([&](const Setting& /*setting*/, auto member) {
    if (!(options.*member)) options.*member = defaults.*member;
  });
}

}  // namespace headrace::llm
