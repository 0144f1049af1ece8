#pragma once

#include <memory>
#include <optional>

#include "runtime/cuda/external_binder.h"
#include "runtime/cuda/image.h"
#include "runtime/cuda/trace_ring.h"

namespace headrace::gpu {

/// Launches the interpreter, and follows its progress through mapped memory.
class CudaExecutable final : public Executable {
 public:
  /// `kernel` is a build of the interpreter that suits the program and the options.
  CudaExecutable(Card& card, const Program& program, const Bindings& bindings, const LoadOptions& options,
                 const void* kernel);
  ~CudaExecutable() override;

  void launch(uint32_t steps) override;
  void launch_on(std::span<const ExternalBuffer> arrays, void* stream) override;
  uint64_t launched() const override { return launched_; }
  bool wait(uint64_t steps, std::chrono::milliseconds timeout) override;
  std::string cancel() override;
  StepTrace trace() override;

  /// For a kernel with warps of its own: the program's tables, and more shared memory after its slots.
  const Launch& linked() const { return image_.launch(); }
  void reserve_shared(uint32_t bytes) { shared_bytes_ += bytes; }

 private:
  HostStatus& host() const { return *host_.get<HostStatus>(); }
  void enqueue(Launch launch, uint32_t steps, cudaStream_t stream);
  uint64_t closed() const;
  bool is_idle() const;
  /// Waits for the launches to leave, resets, and returns their report if they ended early.
  std::string drain_and_reset();

  Card& card_;
  Program program_;
  Image image_;
  Allocation status_, host_, records_;
  std::shared_ptr<CudaEvent> last_launch_;
  const void* kernel_;
  bool is_wide_;
  uint32_t shared_bytes_;
  uint32_t deadline_periods_;
  uint64_t launched_ = 0;
  std::optional<ExternalBinder> external_;
  std::optional<TraceRing> trace_ring_;
  StepTrace latest_trace_;
};

}  // namespace headrace::gpu
