// Keeps a device busy with the steps of one graph, while the host follows behind.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "check/preconditions.h"
#include "engine/model.h"
#include "models/step.h"

namespace headrace::llm {

/// What is added to a model's plain steps, as adapters are. The default adds nothing.
struct StepExtension {
  std::shared_ptr<const LinearHook> hook;
  Bindings buffers;  // for the hook's weights
  /// The contents of the hook's inputs, for a step whose first sequences are these.
  std::function<Tables(const StepShape&, std::span<const Sequence* const>)> tables;
};

class StepRunner {
 public:
  /// Consecutive steps, which are numbered from zero.
  struct Run {
    uint32_t steps = 0;
    /// Launch a step only after the one before has been collected, for outputs that have one copy.
    bool lockstep = false;
    /// Writes the tables of the next launch, which has the steps [first, first + count).
    std::function<void(uint32_t first, uint32_t count)> prepare;
    /// Called in order as each step completes. Returns whether to go on.
    std::function<bool(uint32_t step)> collect;
  };

  /// Compiles and loads the step, and allocates the tensors that the model and the extension do not have.
  StepRunner(Model& model, const StepShape& shape, StepExtension extension, bool traced);

  /// Nothing is left running on the device when this returns or throws.
  void run(const Run& run);

  /// Writes a tensor from the next launch's first step on.
  void write(const std::string& name, std::span<const std::byte> data);
  void write(const std::string& name, std::span<const int32_t> data) { write(name, std::as_bytes(data)); }
  /// Writes one row of a page table.
  void write_pages(const std::string& name, uint32_t row, const Sequence& sequence);
  /// Writes the page tables of the step's first sequences, and the extension's tables.
  void write_sequences(std::span<const Sequence* const> sequences);

  /// Reads a tensor from a row on, as the step that is being collected left it.
  void read(const std::string& name, uint32_t row, std::span<std::byte> data);

  /// The latest step as a trace file, or nothing if it is not traced.
  std::string trace();

 private:
  bool launch_and_collect(const Run& run);
  void write_rows(const std::string& name, uint64_t first_row, std::span<const std::byte> data);

  Model& model_;
  StepShape shape_;
  StepExtension extension_;
  Bindings buffers_;
  Program program_;
  TableGuard guard_;
  std::unique_ptr<Executable> executable_;
  uint64_t collecting_ = 0;  // the step, in the executable's numbering
};

}  // namespace headrace::llm
