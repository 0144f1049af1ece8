// Keeps a device busy with the steps of one graph, while the host follows behind.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "check/preconditions.h"
#include "engine/adapter_pool.h"
#include "engine/model.h"
#include "graph/graph.h"

namespace headrace::llm {

class Pipeline {
 public:
  /// What to run. Its steps are numbered from zero.
  struct Job {
    uint32_t steps = 0;
    /// Launch a step only after the one before has been collected, for outputs that have one copy.
    bool lockstep = false;
    /// Writes the tables of the next launch, which has the steps [first, first + count).
    std::function<void(uint32_t first, uint32_t count)> prepare;
    /// Called in order as each step closes. Returns whether to go on.
    std::function<bool(uint32_t step)> collect;
  };

  /// Compiles and loads the graph, with buffers of its own for the tensors that the model and the bank lack.
  /// `shape` is as for Model::compile.
  Pipeline(Model& model, const Bank* bank, const Graph& graph, bool traced = false,
           std::string_view shape = {});

  /// However it ends, nothing is left running.
  void run(const Job& job);

  /// Writes a tensor from the next launch's first step on.
  void write(const char* name, std::span<const std::byte> data);
  void write(const char* name, std::span<const int32_t> data) { write(name, std::as_bytes(data)); }
  /// Writes one row of a page table.
  void write_pages(const char* name, uint32_t row, const Sequence& sequence);
  /// Writes the page tables of the step's first sequences, and which adapters they have if there is a bank.
  void write_sequences(std::span<const Sequence* const> sequences);

  /// Reads a tensor from a row on, as the step that is being collected left it.
  void read(const char* name, uint32_t row, std::span<std::byte> data);

  /// The latest step as a trace file, or nothing if it is not traced.
  std::string trace();

 private:
  bool advance(const Job& job);
  void write_rows(const char* name, uint64_t first_row, std::span<const std::byte> data);

  Model& model_;
  const Bank* bank_;
  Bindings buffers_;
  Program program_;
  TableGuard guard_;
  std::unique_ptr<Executable> executable_;
  uint64_t collecting_ = 0;  // in the executable's numbering
};

}  // namespace headrace::llm
