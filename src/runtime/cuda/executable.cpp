#include "runtime/cuda/executable.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "isa/require.h"

namespace headrace::gpu {
namespace {

/// Cores wait for each other, and only a cooperative launch keeps all of them resident, under MPS too.
constexpr cudaLaunchAttribute kCooperative{.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};
/// The launch may overlap the previous kernel. Each core waits for that itself, in await_predecessor().
constexpr cudaLaunchAttribute kProgrammatic{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                            .val = {.programmaticStreamSerializationAllowed = 1}};

/// Keeps the launches on a card in the order of their calls, even if they use different CUDA streams.
class LaunchOrder {
 public:
  /// Makes `stream` wait for the card's previous launch, and holds the card's lock until destroyed.
  LaunchOrder(const Card& card, cudaStream_t stream)
      : latest_(latest_on(card)), lock_(latest_.mutex), stream_(stream) {
    check(cudaStreamGetId(stream, &stream_id_), "to examine the stream");
    if (stream_id_ == latest_.stream_id) return;
    if (const auto event = latest_.event.lock())
      check(cudaStreamWaitEvent(stream, event->get()), "to order two streams");
  }

  /// Records `event` after this launch. The event's owner must wait for it before destroying it.
  void record(const std::shared_ptr<CudaEvent>& event) {
    check(cudaEventRecord(event->get(), stream_), "to record a launch");
    latest_.stream_id = stream_id_;
    latest_.event = event;
  }

 private:
  struct Latest {
    std::mutex mutex;
    unsigned long long stream_id = 0;
    std::weak_ptr<CudaEvent> event;
  };

  static Latest& latest_on(const Card& card) {
    static std::mutex mutex;
    static std::map<int, Latest> by_ordinal;
    const std::scoped_lock lock(mutex);
    return by_ordinal[card.ordinal()];
  }

  Latest& latest_;
  std::scoped_lock<std::mutex> lock_;
  cudaStream_t stream_;
  unsigned long long stream_id_ = 0;  // unlike a handle, an id is never reused
};

/// Converts a time to periods of kCheckCycles at the card's highest clock, so that no deadline comes early.
uint32_t periods_in(std::chrono::milliseconds time, const Card& card) {
  int cycles_per_ms = 0;
  check(cudaDeviceGetAttribute(&cycles_per_ms, cudaDevAttrClockRate, card.ordinal()),
        "to read the clock rate");
  const double periods = static_cast<double>(time.count()) * cycles_per_ms / kCheckCycles;
  return static_cast<uint32_t>(std::clamp<double>(periods, 1, UINT32_MAX - 1));
}

}  // namespace

CudaExecutable::CudaExecutable(Card& card, const Program& program, const Bindings& bindings,
                               const LoadOptions& options, const void* kernel)
    : card_(card),
      program_(program),
      image_(card, program, bindings),
      status_(card, sizeof(DeviceStatus), Residence::kDevice),
      host_(card, sizeof(HostStatus), Residence::kHost),
      records_(card, program.cores.size() * kUnitsPerCore * sizeof(UnitRecord), Residence::kDevice),
      last_launch_(std::make_shared<CudaEvent>(card.make_event(cudaEventDisableTiming))),
      kernel_(kernel),
      is_wide_(is_wide(program)),
      shared_bytes_(kRuntimeBytes + image_.launch().slots_offset + image_.launch().ring_bytes),
      deadline_periods_(periods_in(options.deadline, card)) {
  if (options.trace_events != 0) trace_ring_.emplace(card, program.cores.size(), options.trace_events);
  if (options.has_external_buffers) external_.emplace(card, program_, bindings, image_.tables());
  const ContextGuard guard = card.select();
  // This also loads the kernel, which could otherwise wait for the device at the first launch.
  check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(card.properties().sharedMemPerBlockOptin)),
        "to load the interpreter");
}

CudaExecutable::~CudaExecutable() {
  const ContextGuard guard = card_.select();
  std::atomic_ref(host().cancel).store(static_cast<uint32_t>(Ending::kCancelled));
  cudaEventSynchronize(last_launch_->get());
}

void CudaExecutable::launch(uint32_t steps) {
  enqueue(image_.launch(), steps, card_.stream());
  check(cudaEventRecord(last_launch_->get(), card_.stream()), "to record a launch");
}

void CudaExecutable::launch_on(std::span<const ExternalBuffer> arrays, void* stream) {
  ensure(external_.has_value(), "the program was loaded for external buffers");
  const ContextGuard guard = card_.select();
  auto* const callers = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(callers, &capture), "to examine the stream");
  require(capture == cudaStreamCaptureStatusNone,
          "the stream is being captured; a CUDA graph cannot replay a program, whose steps are numbered");
  if (std::atomic_ref(host().ended_early).load() != 0) throw DeviceError(drain_and_reset());

  // The card's own stream holds only the uploads and fills that precede the first step.
  if (launched_ == 0) card_.synchronize();
  LaunchOrder order(card_, callers);
  Launch launch = image_.launch();
  launch.skips_host = !trace_ring_;
  external_->before_launch(arrays, callers, launch);
  enqueue(launch, 1, callers);
  external_->after_launch(arrays, callers);
  order.record(last_launch_);
}

void CudaExecutable::enqueue(Launch launch, uint32_t steps, cudaStream_t stream) {
  launch.status = status_.get<DeviceStatus>();
  launch.host = &host();
  launch.records = records_.get<UnitRecord>();
  launch.deadline_periods = deadline_periods_;
  launch.first_step = static_cast<uint32_t>(launched_);
  launch.steps = steps;
  if (trace_ring_) trace_ring_->attach(launch);

  std::array<cudaLaunchAttribute, 3> attributes{kCooperative};
  uint32_t count = 1;
  if (launch.cluster != 1) {
    attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                           .val = {.clusterDim = {launch.cluster, 1, 1}}};
  }
  // Only a short run of a graph notices the gap between two kernels.
  if (external_ && !is_wide_) attributes[count++] = kProgrammatic;
  const cudaLaunchConfig_t config{.gridDim = static_cast<uint32_t>(program_.cores.size()),
                                  .blockDim = kBlockThreads,
                                  .dynamicSmemBytes = shared_bytes_,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  void* argument = &launch;
  check(cudaLaunchKernelExC(&config, kernel_, &argument), "to launch the interpreter");
  launched_ += steps;
}

uint64_t CudaExecutable::closed() const {
  const uint32_t open =
      static_cast<uint32_t>(launched_) - std::atomic_ref(host().closed_steps).load(std::memory_order_acquire);
  return launched_ - open;
}

bool CudaExecutable::is_idle() const {
  const cudaError_t status = cudaEventQuery(last_launch_->get());
  if (status == cudaErrorNotReady) return false;
  check(status, "while running");
  return true;
}

bool CudaExecutable::wait(uint64_t steps, std::chrono::milliseconds timeout) {
  ensure(steps <= launched_, "only launched steps are waited for");
  const ContextGuard guard = card_.select();
  const auto end = std::chrono::steady_clock::now() + timeout;
  while (true) {
    // The last step counts only once the kernel has left, since a unit that stores nothing may yet fail.
    if (steps < launched_ && closed() >= steps) return true;
    if (is_idle()) {
      const bool failed = std::atomic_ref(host().ended_early).load() != 0;
      if (!failed || (steps < launched_ && closed() >= steps)) return true;
      throw DeviceError(drain_and_reset());
    }
    if (std::chrono::steady_clock::now() >= end) return false;
    std::this_thread::yield();
  }
}

std::string CudaExecutable::cancel() {
  std::atomic_ref(host().cancel).store(static_cast<uint32_t>(Ending::kCancelled));
  return drain_and_reset();
}

StepTrace CudaExecutable::trace() {
  const ContextGuard guard = card_.select();
  check(cudaEventSynchronize(last_launch_->get()), "while running");
  card_.synchronize();
  if (trace_ring_ && closed() > 0) latest_trace_ = trace_ring_->read(closed() - 1);
  return latest_trace_;
}

std::string CudaExecutable::drain_and_reset() {
  const ContextGuard guard = card_.select();
  check(cudaEventSynchronize(last_launch_->get()), "while running");
  std::string report;
  if (host().ended_early != 0) {
    DeviceStatus status{};
    std::vector<UnitRecord> records(program_.cores.size() * kUnitsPerCore);
    check(cudaMemcpyAsync(&status, status_.get(), sizeof status, cudaMemcpyDeviceToHost, card_.stream()),
          "to read a report");
    check(cudaMemcpyAsync(records.data(), records_.get(), records.size() * sizeof(UnitRecord),
                          cudaMemcpyDeviceToHost, card_.stream()),
          "to read a report");
    card_.synchronize();
    report = describe(program_, static_cast<Ending>(status.ending), records);
  }
  if (trace_ring_) {
    trace();
    trace_ring_->clear();
  }
  image_.reset();
  status_.fill(0);
  records_.fill(0);
  host() = {};
  launched_ = 0;
  return report;
}

}  // namespace headrace::gpu
