#include "bench/cuda/kernels.h"

#include "runtime/cuda/kernel.cuh"

namespace headrace::bench {
namespace {

using namespace gpu;

/// A product with an epilogue has one row and one block, so a thread takes each output.
struct HandFusedHandlers : ops::Matvec::Gpu {
  __device__ static bool awaits_operands(Opcode opcode) {
    return ops::HandlerSet<ops::BuiltIn>::awaits_operands(opcode);
  }

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Uop& uop) {
    if (static_cast<uint32_t>(uop.opcode) != ops::BuiltIn::kOpcode<ops::Matvec>)
      return ops::HandlerSet<ops::BuiltIn>::run(context, uop);
    const auto& fused = uop.as<FusedMatvec>();
    fused.epilogue == FusedMatvec::kPlain ? Gpu::run(context, fused.product) : with_epilogue(context, fused);
  }

  template <class Context>
  __device__ __forceinline__ static void with_epilogue(Context& context, const FusedMatvec& fused) {
    ops::Matvec uop = fused.product;
    uop.eps = 0;
    const View other = context.view(fused.other());
    auto* const sums = context.view(uop.scratch).template as<float>();
    context.await_operands();
#pragma unroll 1
    for (uint32_t product = 0; product < (fused.epilogue == FusedMatvec::kGate ? 2 : 1); ++product)
      sum_block(context, uop, uop.cols, product == 0 ? sums : other.as<float>());
    context.sync();

    const uint32_t col = min(context.thread(), uop.cols - 1);
    float value = total_of<Context>(uop, sums, 0, col);
    const float neighbour = __shfl_xor_sync(kAllLanes, value, 1);
    if (fused.epilogue == FusedMatvec::kAddTo) value = other.get(0, col) + value;
    if (fused.epilogue == FusedMatvec::kGate)
      value = activate(ops::Activation::kSilu, value, total_of<Context>(uop, other.as<float>(), 0, col));
    if (fused.epilogue == FusedMatvec::kRotate) {
      const float frequency =
          context.view(fused.frequencies()).get(0, (8 * fused.phase + col) % (8 * fused.head) / 2);
      const float2 pair = col % 2 == 0 ? float2{value, neighbour} : float2{neighbour, value};
      const float2 rotated = ops::Rotation(*other.as<int32_t>(), frequency, {}).of(pair);
      value = col % 2 == 0 ? rotated.x : rotated.y;
    }
    if (context.thread() < uop.cols) context.view(uop.out).set(0, col, value);
  }
};

/// The same units, all in the control unit's warp.
class SingleLoop {
 public:
  __device__ static void run(const Core& core, uint32_t size, uint32_t unit) {
    if (unit != kControlUnit) return;
    SingleLoop loop(core, size);
    sequence(core, core.memory, 0, size, loop.registers_, loop.watch_, loop);
    AwaitCopies<false>()();
  }

  __device__ __forceinline__ uint32_t issue(uint32_t step, uint32_t pc, const Uop& uop) {
    Request request{.pc = pc, .step = step, .entry = entries_};
    TileRoom room;
    if (!ptx::all(decode(core_, size_, uop, registers_, request, room)))
      watch_.fault(WaitReason::kBadAddress);
    if (uop.kind() == UopKind::kStore) {
      stores_ += 1;
      request.ticket = tokens_ += uop.recv;
      store_unit_.serve(request);
    } else {
      entries_ += uop.send;
      request.ticket = stores_ + 1 - uop.memory.after;
      allocator_.allocate(0, entries_, entries_, {}, watch_);
      load_unit_.serve(request);
    }
    return 1;
  }

  __device__ __forceinline__ void end_step(uint32_t step) {
    store_unit_.serve({.pc = Request::kEndOfStep, .step = step});
  }

 private:
  __device__ SingleLoop(const Core& core, uint32_t size)
      : core_(core),
        size_(size),
        watch_(core.launch, kControlUnit),
        allocator_(core.launch),
        load_unit_(core, 0),
        store_unit_(core, 0) {}

  const Core& core_;
  uint32_t size_;
  Watch<NoExitHook> watch_;
  WarpRegisters registers_;
  RingAllocator<false> allocator_;
  LoadUnit<BuildFor<1, false>> load_unit_;
  StoreUnit<BuildFor<1, false>> store_unit_;
  uint32_t entries_ = 0, stores_ = 0, tokens_ = 0;
};

}  // namespace

const void* hand_fused_kernel() {
  return reinterpret_cast<const void*>(&interpret<BuildFor<1, false>, HandFusedHandlers>);
}

const void* single_loop_kernel() {
  return reinterpret_cast<const void*>(
      &interpret<BuildFor<1, false>, ops::HandlerSet<ops::BuiltIn>, SingleLoop>);
}

}  // namespace headrace::bench
