#include "runtime/cuda/executable.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "isa/require.h"
#include "runtime/cuda/service_kernels.h"

namespace headrace::gpu {
namespace {

/// Cores wait for each other, and only a cooperative launch keeps all of them resident, under MPS too.
constexpr cudaLaunchAttribute kCooperative{.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}};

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

/// Until the end of the scope, this thread may allocate, and wait for other streams, without ending a
/// capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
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

CudaExecutable::CudaExecutable(std::span<Card* const> cards, const Program& program, const Bindings& bindings,
                               const LoadOptions& options, const void* kernel)
    : card_(*cards[0]),
      program_(program),
      storage_(cards, program, bindings),
      join_(cards),
      last_launch_(std::make_shared<CudaEvent>(card_.make_event(cudaEventDisableTiming))),
      kernel_(kernel),
      is_wide_(is_wide(program)),
      deadline_periods_(periods_in(options.deadline, card_)) {
  for (uint32_t rank = 0; rank < cards.size(); ++rank) {
    Card& card = *cards[rank];
    ranks_.push_back({card,
                      Image(card, RankProgram(program, rank), storage_, rank, ranks_sharing(cards, card)),
                      Allocation(card, sizeof(HostStatus), Residence::kHost),
                      Allocation(card, size_t{program.cores_per_rank()} * kUnitsPerCore * sizeof(UnitRecord),
                                 Residence::kDevice)});
    const ContextGuard guard = card.select();
    // This also loads the kernel, which could otherwise wait for the device at the first launch.
    check(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(card.properties().sharedMemPerBlockOptin)),
          "to load the interpreter");
  }
  shared_bytes_ = kRuntimeBytes + linked().slots_offset + linked().ring_bytes;
  if (options.trace_events != 0) trace_ring_.emplace(card_, program.cores.size(), options.trace_events);
  if (options.has_external_buffers) {
    external_.emplace(card_, program_, bindings, ranks_[0].image.tables());
    step_counts_.emplace(card_, program.cores.size() * sizeof(uint32_t), Residence::kDevice);
  }
}

CudaExecutable::~CudaExecutable() {
  const ContextGuard guard = card_.select();
  ask_to_cancel();
  await_launches();
}

void CudaExecutable::launch(uint32_t steps) {
  if (ranks_.size() == 1) {
    Launch launch = launch_of(ranks_[0], steps);
    enqueue(&launch, 1, card_.stream());
  } else {
    // A kernel writes to every rank's memory, so it comes between what is queued on any of them.
    join_();
    enqueue_ranks(steps);
    join_();
  }
  launched_ += steps;
  check(cudaEventRecord(last_launch_->get(), card_.stream()), "to record a launch");
}

void CudaExecutable::launch_on(std::span<const ExternalBuffer> arrays, void* stream) {
  ensure(external_.has_value(), "the program was loaded for external buffers");
  const ContextGuard guard = card_.select();
  auto* const callers = static_cast<cudaStream_t>(stream);
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(callers, &capture), "to examine the stream");
  if (capture != cudaStreamCaptureStatusNone) {
    const RelaxedCapture relaxed;
    const ExternalBinder::Tables tables = external_->lasting_tables(arrays);
    card_.synchronize();
    is_captured_ = true;
    enqueue_on(arrays, tables, callers);
    return;
  }
  if (ended_early()) throw DeviceError(drain_and_reset());

  // The card's own stream holds only the uploads and fills that precede the first step.
  if (launched_ == 0) card_.synchronize();
  LaunchOrder order(card_, callers);
  enqueue_on(arrays, external_->recent_tables(arrays, callers), callers);
  launched_ += 1;
  order.record(last_launch_);
}

void CudaExecutable::enqueue_on(std::span<const ExternalBuffer> arrays, ExternalBinder::Tables tables,
                                cudaStream_t stream) const {
  Launch launch = launch_of(ranks_[0], 1);
  launch.maps = tables.maps;
  launch.tensors = tables.tensors;
  launch.skips_host = !trace_ring_;
  launch.step_counts = step_counts_->get<uint32_t>();
  external_->stage_inputs(arrays, stream);
  enqueue(&launch, 1, stream);
  external_->unstage_results(arrays, stream);
}

Launch CudaExecutable::launch_of(const Rank& rank, uint32_t steps) const {
  Launch launch = rank.image.launch();
  launch.host = &rank.status();
  launch.records = rank.records.get<UnitRecord>();
  launch.deadline_periods = deadline_periods_;
  launch.first_step = static_cast<uint32_t>(launched_);
  launch.steps = steps;
  if (trace_ring_) trace_ring_->attach(launch);
  return launch;
}

void CudaExecutable::enqueue(void* argument, uint32_t ranks, cudaStream_t stream) const {
  std::array<cudaLaunchAttribute, 3> attributes{kCooperative};
  uint32_t count = 1;
  if (program_.cluster != 1) {
    attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                           .val = {.clusterDim = {program_.cluster, 1, 1}}};
  }
  // Only a short run of a graph notices the gap between two kernels.
  if (external_ && !is_wide_) attributes[count++] = kProgrammatic;
  const cudaLaunchConfig_t config{.gridDim = {program_.cores_per_rank(), ranks},
                                  .blockDim = kBlockThreads,
                                  .dynamicSmemBytes = shared_bytes_,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel_, &argument), "to launch the interpreter");
}

/// Only the blocks of one launch are sure to be resident together, so the ranks that share a card share one.
void CudaExecutable::enqueue_ranks(uint32_t steps) const try {
  std::map<int, std::vector<const Rank*>> by_card;
  for (const Rank& rank : ranks_) by_card[rank.card.ordinal()].push_back(&rank);
  for (const auto& [ordinal, sharing] : by_card) {
    RankLaunches launches{};
    std::ranges::transform(sharing, launches.rows, [&](const Rank* rank) { return launch_of(*rank, steps); });
    enqueue(&launches, sharing.size(), sharing[0]->card.stream());
  }
} catch (const DeviceError&) {
  // The kernels that did start wait for the rest, and may write to any rank's memory until they leave.
  ask_to_cancel();
  for (const Rank& rank : ranks_) cudaStreamSynchronize(rank.card.stream());
  throw;
}

void CudaExecutable::ask_to_cancel() const {
  for (const Rank& rank : ranks_)
    std::atomic_ref(rank.status().cancel).store(static_cast<uint32_t>(Ending::kCancelled));
}

bool CudaExecutable::ended_early() const {
  return std::ranges::any_of(
      ranks_, [](const Rank& rank) { return std::atomic_ref(rank.status().ended_early).load() != 0; });
}

cudaError_t CudaExecutable::await_launches() const {
  return is_captured_ ? cudaDeviceSynchronize() : cudaEventSynchronize(last_launch_->get());
}

uint64_t CudaExecutable::closed() const {
  if (step_counts_) return std::atomic_ref(ranks_[0].status().closed_steps).load(std::memory_order_acquire);
  uint32_t open = 0;
  for (const Rank& rank : ranks_) {
    const uint32_t ended = std::atomic_ref(rank.status().closed_steps).load(std::memory_order_acquire);
    open = std::max(open, static_cast<uint32_t>(launched_) - ended);
  }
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
      if (is_captured_) check(await_launches(), "while running");
      if (!ended_early() || (steps < launched_ && closed() >= steps)) return true;
      throw DeviceError(drain_and_reset());
    }
    if (std::chrono::steady_clock::now() >= end) return false;
    std::this_thread::yield();
  }
}

std::string CudaExecutable::cancel() {
  ask_to_cancel();
  return drain_and_reset();
}

StepTrace CudaExecutable::trace() {
  const ContextGuard guard = card_.select();
  check(await_launches(), "while running");
  card_.synchronize();
  if (trace_ring_ && closed() > 0) latest_trace_ = trace_ring_->read(closed() - 1);
  return latest_trace_;
}

std::string CudaExecutable::read_report() const {
  const size_t units = size_t{program_.cores_per_rank()} * kUnitsPerCore;
  std::vector<UnitRecord> records(ranks_.size() * units);
  Ending ending = Ending::kRunning;
  for (size_t number = 0; number < ranks_.size(); ++number) {
    const Rank& rank = ranks_[number];
    DeviceStatus status{};
    check(cudaMemcpyAsync(&status, rank.image.launch().status, sizeof status, cudaMemcpyDeviceToHost,
                          rank.card.stream()),
          "to read a report");
    check(cudaMemcpyAsync(&records[number * units], rank.records.get(), units * sizeof(UnitRecord),
                          cudaMemcpyDeviceToHost, rank.card.stream()),
          "to read a report");
    rank.card.synchronize();
    // Two ranks may have ended it at once, and a deadline then says the least.
    ending = std::max(ending, static_cast<Ending>(status.ending));
  }
  return describe(program_, ending, records);
}

std::string CudaExecutable::drain_and_reset() {
  const ContextGuard guard = card_.select();
  check(await_launches(), "while running");
  std::string report = ended_early() ? read_report() : "";
  if (trace_ring_) {
    trace();
    trace_ring_->clear();
  }
  storage_.reset();
  for (const Rank& rank : ranks_) {
    rank.image.reset();
    rank.records.fill(0);
    rank.status() = {};
  }
  if (step_counts_) step_counts_->fill(0);
  if (is_captured_) card_.synchronize();  // a replay would not wait for those fills
  launched_ = 0;
  return report;
}

}  // namespace headrace::gpu
