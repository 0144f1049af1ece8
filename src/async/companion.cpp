#include "async/companion.h"

#include <algorithm>

#include "isa/require.h"
#include "isa/text.h"

namespace headrace::async::detail {

ParsedCompanion::ParsedCompanion(std::string_view text) : program_(parse_program(text, "program")) {
  require(
      program_.streams == 1 && tier_of(program_) == Tier::kDecode,
      "a program that runs beside tasks has one stream and is not wide, since no other has a warp to spare");
}

std::span<std::byte> ParsedCompanion::tensor(std::string_view name) const {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), "the program has no input or output `{}`", name);
  return found->second;
}

void* ParsedCompanion::counter(std::string_view dependency, uint32_t plane) const {
  const auto found = std::ranges::find(program_.dependencies, dependency, &Dependency::name);
  require(found != program_.dependencies.end(), "the program has no dependency `{}`", dependency);
  require(plane < found->planes, "the dependency `{}` has no plane {}: it has {}", dependency, plane,
          found->planes);
  return counter_at(found - program_.dependencies.begin(), plane);
}

}  // namespace headrace::async::detail
