#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>

#include "runtime/cuda/external_binder.h"
#include "runtime/cuda/image.h"
#include "runtime/cuda/rank_group.h"
#include "runtime/cuda/trace_ring.h"

namespace headrace::gpu {

/// Launches the interpreter, and follows its progress through mapped memory.
class CudaExecutable final : public Executable {
 public:
  /// There is a card for each rank. `kernel` is a build of the interpreter that suits the program and the
  /// options.
  CudaExecutable(std::span<Card* const> cards, const Program& program, const Bindings& bindings,
                 const LoadOptions& options, const void* kernel);
  ~CudaExecutable() override;

  void launch(uint32_t steps) override;
  void launch_on(std::span<const ExternalBuffer> arrays, void* stream) override;
  uint64_t launched() const override { return launched_; }
  bool wait(uint64_t steps, std::chrono::milliseconds timeout) override;
  std::string cancel() override;
  StepTrace trace() override;

  /// For a kernel with warps of its own: the program's tables, and more shared memory after its slots.
  const Launch& linked() const { return ranks_[0].image.launch(); }
  void reserve_shared(uint32_t bytes) { shared_bytes_ += bytes; }

 private:
  struct Rank {
    Card& card;
    Image image;
    Allocation host, records;

    HostStatus& status() const { return *host.get<HostStatus>(); }
  };

  Launch launch_of(const Rank& rank, uint32_t steps) const;
  /// `argument` is what the kernel takes, for `ranks` ranks.
  void enqueue(void* argument, uint32_t ranks, cudaStream_t stream) const;
  void enqueue_on(std::span<const ExternalBuffer> arrays, ExternalBinder::Tables tables,
                  cudaStream_t stream) const;
  void enqueue_ranks(uint32_t steps) const;
  void ask_to_cancel() const;
  bool ended_early() const;
  std::string read_report() const;
  /// Nothing says which stream replays a captured launch, so after a capture this waits for the whole card.
  cudaError_t await_launches() const;
  uint64_t closed() const;
  bool is_idle() const;
  /// Waits for the launches to leave, resets, and returns their report if they ended early.
  std::string drain_and_reset();

  Card& card_;  // that of rank 0, whose stream follows the launches of all
  Program program_;
  Storage storage_;
  std::deque<Rank> ranks_;
  StreamJoin join_;
  std::shared_ptr<CudaEvent> last_launch_;
  const void* kernel_;
  bool is_wide_;
  uint32_t shared_bytes_ = 0;
  uint32_t deadline_periods_;
  uint64_t launched_ = 0;
  bool is_captured_ = false;
  std::optional<ExternalBinder> external_;
  std::optional<Allocation> step_counts_;  // with external buffers; see Launch
  std::optional<TraceRing> trace_ring_;
  StepTrace latest_trace_;
};

}  // namespace headrace::gpu
