#include "engine/step_runner.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "isa/require.h"
#include "trace/file.h"

namespace headrace::llm {
namespace {

/// Enough steps to hide the cost of a launch. A second launch is queued behind the one that runs.
constexpr uint32_t kLaunchSteps = 16;
static_assert(2 * kLaunchSteps < kRingSteps, "no step may overwrite a result that is still to be collected");

constexpr std::chrono::milliseconds kPollInterval{20};

}  // namespace

StepRunner::StepRunner(Model& model, const StepShape& shape, StepExtension extension, bool traced)
    : model_(model),
      shape_(shape),
      extension_(std::move(extension)),
      buffers_(model.buffers()),
      program_(model.compile(step_graph(model.config(), model.capacity(), shape, extension_.hook.get()),
                             tuning_key(model.config(), shape))),
      guard_(program_) {
  Device& device = model.device();
  buffers_.insert(extension_.buffers.begin(), extension_.buffers.end());
  for (const TensorDecl& tensor : program_.tensors) {
    const bool is_bound = tensor.role == Role::kInput || tensor.role == Role::kOutput;
    if (!is_bound || buffers_.contains(tensor.name)) continue;
    buffers_[tensor.name] = device.allocate(
        tensor.layout, tensor.name == tensors::kSampled ? Residence::kHost : Residence::kDevice);
  }
  executable_ =
      device.load(program_, buffers_, {.trace_events = traced ? trace::events_per_unit(program_) : 0});
}

void StepRunner::run(const Run& run) {
  try {
    if (!launch_and_collect(run)) executable_->cancel();
  } catch (...) {
    executable_->cancel();
    throw;
  }
}

/// Returns whether every step that it launched has completed.
bool StepRunner::launch_and_collect(const Run& run) {
  const uint64_t origin = executable_->launched();
  const uint32_t launch_steps = run.lockstep ? 1 : kLaunchSteps;
  const uint32_t lead = run.lockstep ? 0 : kLaunchSteps;
  uint32_t queued = 0;
  for (uint32_t step = 0; step < run.steps; ++step) {
    while (queued < run.steps && queued - step <= lead) {
      // A launch stops at the end of the rings, so that each of its tables is one write.
      const auto ring_left = static_cast<uint32_t>(kRingSteps - (origin + queued) % kRingSteps);
      const uint32_t count = std::min({launch_steps, ring_left, run.steps - queued});
      run.prepare(queued, count);
      guard_.require_preconditions(executable_->launched(), count);
      executable_->launch(count);
      queued += count;
    }
    collecting_ = origin + step;
    do {
      if (model_.interrupted()) throw Interrupted(executable_->cancel());
    } while (!executable_->wait(collecting_ + 1, kPollInterval));
    if (!run.collect(step)) return step + 1 == queued;
  }
  return true;
}

void StepRunner::write_rows(const std::string& name, uint64_t first_row, std::span<const std::byte> data) {
  guard_.write(name, first_row, data);
  buffers_.at(name)->write(first_row, data);
}

void StepRunner::write(const std::string& name, std::span<const std::byte> data) {
  write_rows(name, buffers_.at(name)->layout().first_row(executable_->launched(), 0), data);
}

void StepRunner::write_pages(const std::string& name, uint32_t row, const Sequence& sequence) {
  std::vector<int32_t> pages(buffers_.at(name)->layout().cols, PagePool::kNullPage);
  ensure(sequence.pages().size() <= pages.size(), "a sequence fits the context");
  std::ranges::copy(sequence.pages(), pages.begin());
  write_rows(name, row, std::as_bytes(std::span(pages)));
}

void StepRunner::write_sequences(std::span<const Sequence* const> sequences) {
  for (uint32_t row = 0; row < sequences.size(); ++row) write_pages(tensors::kPages, row, *sequences[row]);
  if (!extension_.tables) return;
  for (const auto& [name, words] : extension_.tables(shape_, sequences)) write(name, words);
}

void StepRunner::read(const std::string& name, uint32_t row, std::span<std::byte> data) {
  Buffer& buffer = *buffers_.at(name);
  buffer.read(buffer.layout().first_row(collecting_, 0) + row, data);
}

std::string StepRunner::trace() { return trace::capture(model_.device(), program_, *executable_); }

}  // namespace headrace::llm
