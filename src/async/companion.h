#pragma once

#include <map>
#include <string>

#include "headrace/async/detail/backend.h"
#include "isa/program.h"

namespace headrace::async::detail {

/// The part of a Companion, a µop program that runs beside async tasks, that both back ends share.
class ParsedCompanion : public Companion {
 public:
  uint32_t executors() const final { return program_.cores.size(); }
  std::span<std::byte> tensor(std::string_view name) const final;
  void* counter(std::string_view dependency, uint32_t plane) const final;

 protected:
  explicit ParsedCompanion(std::string_view text);

  headrace::Program program_;
  std::map<std::string, std::span<std::byte>, std::less<>> tensors_;  // the inputs and outputs

 private:
  virtual void* counter_at(uint32_t dependency, uint32_t plane) const = 0;
};

}  // namespace headrace::async::detail
