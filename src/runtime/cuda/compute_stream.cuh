// A compute stream: one execution unit, or both together. Every warp runs the control µops for itself,
// so they cost no barrier. To a handler, this class is the context of isa/gpu_handler.cuh.
#pragma once

#include <cstdint>

#include "ops/epilogue.h"
#include "runtime/cuda/build.cuh"
#include "runtime/cuda/ring.cuh"
#include "runtime/cuda/sequencer.cuh"
#include "runtime/cuda/stream_barrier.cuh"
#include "runtime/cuda/tracer.cuh"

namespace headrace::gpu {

template <class Build, class Handlers, bool kIsVectorStream = false>
class ComputeStream {
 public:
  static constexpr Tier kTier = Build::kTier;
  static constexpr bool kManyRows = Build::kManyRows, kHasSlots = !kIsVectorStream;
  static constexpr uint32_t kWarps = kComputeWarps / Build::kStreams;
  static constexpr uint32_t kThreads = kWarps * kWarpSize;

  __device__ ComputeStream(const Core& core, uint32_t stream, uint32_t warp)
      : core_(core),
        warp_(warp),
        queues_(local_memory().queues.streams[stream]),
        barrier_{stream},
        watch_(core.launch, kFirstComputeUnit + stream, barrier_),
        tracer_(core.launch, kFirstComputeUnit + stream),
        slot_(core.first_launch) {}

  __device__ __forceinline__ void run(uint32_t first, uint32_t size) {
    first_ = first;
    sequence(core_, core_.compute, first, size, registers_, watch_, *this);
    barrier_.finish();
  }

  // For the sequencer.

  __device__ __forceinline__ uint32_t issue(uint32_t step, uint32_t pc, const Uop& uop) {
    // Otherwise every handler's per-lane addresses are lifted out of the interpreter's loop, and spilled.
    thread_ = ptx::opaque(threadIdx.x);
    warp_ = ptx::opaque(warp_);
    tracer_.issue();
    const uint32_t first_entry = entry_;
    take_operands(uop);
    pc_ = pc;
    fused_ = Build::kWide ? 0 : ops::count_fused(uop);
    landed_ = false;
    if constexpr (kManyRows) sync();  // no wgmma may start if a warp exited between two µops
    if (operands_ == 0) tracer_.ready();
    Handlers::run(*this, uop);
    sync();
    if (uop.send != 0) {
      tokens_ += 1;
      if (warp() == 0) queues_.tokens.publish({tokens_, tokens_});
    }
    tracer_.finish({.pc = pc, .step = step, .entries = entry_ - first_entry}, thread() == kThreads - 1);
#pragma unroll 1
    for (uint32_t i = 1; Build::kTraced && i <= fused_; ++i) {
      tracer_.issue();
      tracer_.ready();
      tracer_.finish({.pc = pc + i, .step = step}, thread() == kThreads - 1);
    }
    return 1 + fused_;
  }

  __device__ static void end_step(uint32_t /*step*/) {}

  __device__ __forceinline__ uint32_t claim(uint32_t /*step*/, uint32_t /*pool*/, bool /*is_first*/)
    requires Build::kWide
  {
    Mailbox& mailbox = wide_queues().tasks[stream()];
    const uint32_t message = registers_.get(WarpRegisters::kMessages);
    watch_.until(WaitReason::kTask, mailbox.posted, message);
    const uint32_t pc = ptx::from_lane(0, mailbox.pc);
    ptx::as_one([&] { mailbox.taken[0].arrive(); });
    registers_.set(WarpRegisters::kMessages, static_cast<int32_t>(message + 1));
    return pc;
  }

  // For handlers.

  __device__ uint32_t thread() const { return thread_ % kThreads; }
  __device__ uint32_t warp() const { return warp_ % kWarps; }
  __device__ uint32_t lane() const { return thread_ % kWarpSize; }
  __device__ void sync() const { barrier_.join(); }
  __device__ uint32_t slots() const { return core_.first_launch.slots; }
  __device__ int32_t reg(uint32_t index) const { return registers_.get(index); }
  __device__ View view(Place place) const {
    return {arena_at(place.offset()), place.pitch(), place.dtype() == DType::kBf16};
  }

  __device__ uint32_t fused() const { return fused_; }
  __device__ __forceinline__ Uop uop(uint32_t ahead) const { return core_.compute[first_ + pc_ + ahead]; }

  __device__ __forceinline__ void await_operands() {
    if (Build::kWide || operands_ == 0) return;
    // A warp parks only if all its lanes try one barrier.
    const uint32_t first = entry_ - operands_;
    uint32_t next = first;
    watch_.until(WaitReason::kOperand, [&] {
#pragma unroll 1
      while (ptx::all(queues_.landed.try_wait(next))) {
        if (++next == entry_) return true;
      }
      return false;
    });
    if (lane() < operands_) queues_.released[first + lane()].arrive();
    __syncwarp();
    operands_ = 0;
    tracer_.ready();
  }

  __device__ __forceinline__ Tile next_tile() {
    if (!ptx::all(landed_)) tracer_.stall([&] { await_entry(); });
    return tile(0);
  }

  /// Also tests the next entry, so that the test's latency hides behind the handler's arithmetic.
  __device__ __forceinline__ void release_tile() {
    release_entry();
    landed_ = queues_.landed.test(entry_);
  }

  __device__ __forceinline__ bool have_landed(uint32_t first, uint32_t count) const {
    return queues_.landed.test(entry_ + first + min(lane(), count - 1));
  }

  __device__ __forceinline__ void await_tiles(uint32_t first, uint32_t count) {
    const uint32_t own = entry_ + first + min(lane(), count - 1);
    if (!ptx::all(queues_.landed.test(own)))
      tracer_.stall([&] { watch_.until(WaitReason::kOperand, queues_.landed, own); });
  }

  /// Even lanes have looked at the next tile, and odd lanes at the one after.
  struct Peek {
    bool has_landed;
    uint32_t offset, lane;

    /// Waits for the answers. The shuffles are ones that the compiler does not take to be uniform.
    __device__ __forceinline__ TilesAhead resolve() const {
      return {ptx::ballot(!has_landed),
              {{arena_at(ptx::from_lane(lane & ~1U, offset))}, {arena_at(ptx::from_lane(lane | 1, offset))}}};
    }
  };

  __device__ __forceinline__ Peek peek_tiles() const {
    const bool has_landed = queues_.landed.test(entry_ + lane() % 2);
    return {has_landed, static_cast<uint32_t>(tile(lane() % 2).data - arena_at(0)), lane()};
  }

  /// See isa/gpu_handler.cuh. Every instruction in a loop of wgmma instructions takes time from the tensor
  /// cores, so this keeps in registers what the compiler would work out anew in each iteration.
  class TileRun {
   public:
    __device__ __forceinline__ explicit TileRun(ComputeStream& stream)
        : stream_(stream),
          memory_(*ptx::shared_pointer<LocalMemory>(ptx::from_lane(0, ptx::shared_address(&local_memory())))),
          slots_(stream.slot_),
          entry_(ptx::from_lane(0, stream.entry_)),
          is_first_(ptx::all(stream.warp() == 0)) {}

    __device__ __forceinline__ Tile next() { return {slots_.next()}; }

    __device__ __forceinline__ bool has_landed(uint32_t number) const {
      return queues().landed.test(entry_ + number);
    }

    __device__ __forceinline__ void await(uint32_t number) {
      stream_.tracer_.stall([&] {
        stream_.watch_.until(WaitReason::kOperand, [&] { return queues().landed.try_wait(entry_ + number); });
      });
    }

    __device__ __forceinline__ void release(uint32_t number, bool takes_part) {
      __syncwarp();
      if (takes_part) queues().released[entry_ + number].arrive();
      __syncwarp();
    }

    __device__ __forceinline__ void pass(uint32_t count) {
      entry_ += count;
      if (is_first_) ptx::store_relaxed_shared(wide_queues(memory_).consumed[0], entry_);
    }

    __device__ __forceinline__ void end() {
      const uint32_t count = entry_ - stream_.entry_;
      stream_.entry_ += count;
      stream_.slot_.advance(count % stream_.core_.first_launch.slots);
    }

   private:
    __device__ StreamQueues& queues() const { return memory_.queues.streams[0]; }

    ComputeStream& stream_;
    LocalMemory& memory_;
    RingWalk slots_;
    uint32_t entry_;
    bool is_first_;
  };

  __device__ __forceinline__ void await_result() {
    tracer_.stall([&] { await_slot(core_.first_launch, entry_, watch_); });
  }

  __device__ Tile tile(uint32_t number) const {
    if constexpr (Build::kWide) return {slot_.data(number)};
    return {arena_at(queues_.slot_offsets[(entry_ + number) % kQueueEntries])};
  }

  __device__ __forceinline__ bool is_cut_short(uint32_t number) const {
    return ptx::all(local_memory().queues.cut_short[(entry_ + number) % kQueueEntries] == entry_ + number);
  }

  __device__ __forceinline__ void release_tiles(uint32_t count) {
    __syncwarp();
    if (lane() < count) queues_.released[entry_ + lane()].arrive();
    __syncwarp();
    advance(count);
  }

  __device__ __forceinline__ void give_tile() {
    ptx::fence_shared_for_copies();
    ptx::as_one([&] { local_memory().queues.given[given_].arrive(); });
    given_ += 1;
    advance(1);
  }

 private:
  using Barrier = cuda::std::conditional_t<kManyRows, VotingBarrier<kThreads>, FlagBarrier<kThreads>>;

  __device__ uint32_t stream() const { return Build::kStreams == 1 ? 0 : warp_ / kWarps; }

  /// Moves past the µop's operands, and waits for them unless its handler will. An mbarrier tells only two
  /// phases apart, so no handler may look at the tiles that follow many operands until those have landed.
  __device__ __forceinline__ void take_operands(const Uop& uop) {
    if constexpr (Build::kWide) {
      // Each takes a slot of the ring, so the last may need the first's.
#pragma unroll 1
      for (uint32_t i = 0; i < uop.recv; ++i) {
        await_entry();
        release_entry();
      }
    } else {
      operands_ = uop.recv;
      advance(operands_);
      if (!Handlers::awaits_operands(uop.opcode) || operands_ > kQueueEntries / 2) await_operands();
    }
  }

  __device__ __forceinline__ void advance(uint32_t entries) {
    entry_ += entries;
    if constexpr (Build::kWide) {
      slot_.advance(entries);
      if (warp() == 0) ptx::store_relaxed_shared(wide_queues().consumed[stream()], entry_);
    }
  }

  __device__ __forceinline__ void await_entry() {
    watch_.until(WaitReason::kOperand, queues_.landed, entry_);
  }

  __device__ __forceinline__ void release_entry() {
    ptx::as_one([&] { queues_.released[entry_].arrive(); });
    advance(1);
  }

  const Core& core_;
  uint32_t warp_;
  StreamQueues& queues_;
  Barrier barrier_;
  Watch<Barrier> watch_;
  Tracer<Build::kTraced> tracer_;
  RingCursor slot_;  // of entry_, in a wide core
  WarpRegisters registers_;
  uint32_t thread_ = 0, entry_ = 0, given_ = 0;
  uint32_t first_ = 0, pc_ = 0, fused_ = 0;
  uint32_t operands_ = 0;  // the entries before entry_ that it has yet to wait for
  bool landed_ = false;    // whether entry_ is already known to have landed
  uint32_t tokens_ = 0;
};

}  // namespace headrace::gpu
