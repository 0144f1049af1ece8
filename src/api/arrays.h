#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "api/lower.h"
#include "headrace/graph.h"
#include "runtime/device.h"

namespace headrace::graph {

/// The inputs and outputs of a program, and the checks that make the caller's arrays safe to run it on.
class Arguments {
 public:
  /// `cuda` is the number of the program's card. `lowered` outlives this.
  Arguments(const Lowered& lowered, std::optional<int> cuda);

  const Shapes& inputs() const { return inputs_; }
  const Shapes& outputs() const { return outputs_; }

  /// Binds all of them, or throws.
  void bind(const Arrays& arrays);

  /// These and the bound arrays, for Executable::launch_on. The result lasts until the next call.
  std::span<const ExternalBuffer> complete(const Arrays& arrays);

 private:
  /// Sets `latest_` to these and the bound arrays.
  void overlay(const Arrays& arrays);
  ExternalBuffer borrow(const TensorDecl& tensor, const Array& array) const;
  void require_apart(size_t output, size_t other) const;

  const std::vector<TensorDecl>& tensors_;
  std::optional<int> cuda_;
  std::vector<bool> linked_;  // by tensor
  Shapes inputs_, outputs_;
  std::map<std::string, size_t, std::less<>> ids_;  // of those
  std::map<size_t, size_t> aliases_;
  std::vector<ExternalBuffer> bound_, latest_;  // by tensor
};

}  // namespace headrace::graph
