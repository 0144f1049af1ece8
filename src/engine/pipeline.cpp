#include "engine/pipeline.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "isa/require.h"
#include "models/step.h"
#include "trace/file.h"

namespace headrace::llm {
namespace {

/// Long enough to hide the cost of a launch. A second one is queued behind the one that runs.
constexpr uint32_t kLaunchSteps = 16;
static_assert(2 * kLaunchSteps < kRingSteps, "no step may overwrite a result that is still to be collected");

constexpr std::chrono::milliseconds kPollInterval{20};

}  // namespace

Pipeline::Pipeline(Model& model, const Bank* bank, const Graph& graph, bool traced, std::string_view shape)
    : model_(model),
      bank_(bank),
      buffers_(model.buffers()),
      program_(model.compile(graph, shape)),
      guard_(program_) {
  Device& device = model.device();
  if (bank != nullptr) buffers_.insert(bank->buffers().begin(), bank->buffers().end());
  for (const TensorDecl& tensor : graph.tensors()) {
    if (buffers_.contains(tensor.name)) continue;
    buffers_[tensor.name] = device.allocate(
        tensor.layout, tensor.name == tensors::kSampled ? Residence::kHost : Residence::kDevice);
  }
  executable_ =
      device.load(program_, buffers_, {.trace_events = traced ? trace::events_per_unit(program_) : 0});
}

void Pipeline::run(const Job& job) {
  try {
    if (!advance(job)) executable_->cancel();
  } catch (...) {
    executable_->cancel();
    throw;
  }
}

/// Says whether every step that it launched has closed.
bool Pipeline::advance(const Job& job) {
  const uint64_t origin = executable_->launched();
  const uint32_t launch_steps = job.lockstep ? 1 : kLaunchSteps;
  const uint32_t lead = job.lockstep ? 0 : kLaunchSteps;
  uint32_t queued = 0;
  for (uint32_t step = 0; step < job.steps; ++step) {
    while (queued < job.steps && queued - step <= lead) {
      // A launch stops at the end of the rings, so that each of its tables is one write.
      const auto ring_left = static_cast<uint32_t>(kRingSteps - (origin + queued) % kRingSteps);
      const uint32_t count = std::min({launch_steps, ring_left, job.steps - queued});
      job.prepare(queued, count);
      guard_.require_preconditions(executable_->launched(), count);
      executable_->launch(count);
      queued += count;
    }
    collecting_ = origin + step;
    do {
      if (model_.interrupted()) throw Interrupted(executable_->cancel());
    } while (!executable_->wait(collecting_ + 1, kPollInterval));
    if (!job.collect(step)) return step + 1 == queued;
  }
  return true;
}

void Pipeline::write_rows(const char* name, uint64_t first_row, std::span<const std::byte> data) {
  guard_.write(name, first_row, data);
  buffers_.at(name)->write(first_row, data);
}

void Pipeline::write(const char* name, std::span<const std::byte> data) {
  write_rows(name, buffers_.at(name)->layout().first_row(executable_->launched(), 0), data);
}

void Pipeline::write_pages(const char* name, uint32_t row, const Sequence& sequence) {
  std::vector<int32_t> pages(buffers_.at(name)->layout().cols, PagePool::kSparePage);
  ensure(sequence.pages().size() <= pages.size(), "a sequence fits the context");
  std::ranges::copy(sequence.pages(), pages.begin());
  write_rows(name, row, std::as_bytes(std::span(pages)));
}

void Pipeline::write_sequences(std::span<const Sequence* const> sequences) {
  for (uint32_t row = 0; row < sequences.size(); ++row) write_pages(tensors::kPages, row, *sequences[row]);
  if (bank_ == nullptr) return;
  const Layout& mask = buffers_.at(tensors::kRankMask)->layout();
  std::vector<std::span<const int32_t>> pages(mask.rows);
  for (size_t row = 0; row < sequences.size(); ++row) pages[row] = bank_->pages_of(sequences[row]->adapter());

  const bool is_listed = buffers_.contains(tensors::kLiveRanks);
  const RankTables tables = compose(pages, mask.cols, !is_listed);
  write(tensors::kRankMask, std::as_bytes(std::span(tables.mask)));
  if (!is_listed) return;
  write(tensors::kShrinkPages, tables.shrink_pages());
  write(tensors::kExpandPages, tables.list);
  write(tensors::kLiveRanks, std::span(&tables.live, 1));
}

void Pipeline::read(const char* name, uint32_t row, std::span<std::byte> data) {
  Buffer& buffer = *buffers_.at(name);
  buffer.read(buffer.layout().first_row(collecting_, 0) + row, data);
}

std::string Pipeline::trace() { return trace::capture(model_.device(), program_, *executable_); }

}  // namespace headrace::llm
