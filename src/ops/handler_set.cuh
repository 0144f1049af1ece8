// The dispatch from a µop's opcode to its operator's GPU handler.
#pragma once

#include <vector>

#include "ops/apply/gpu.cuh"
#include "ops/apply/gpu_store.cuh"
#include "ops/list.h"

namespace headrace::ops {

/// Whether a kind of stream has the handler for a mnemonic. It leaves out what it could never be given.
template <class Op, class Stream>
constexpr bool has_handler(const Mnemonic& mnemonic) {
  constexpr bool kExists =
      kIsShort<Op> ? op::kTakesOnGpu<Op> || op::kRunsOnGpu<Op> : requires { sizeof(typename Op::Gpu); };
  return kExists && Stream::kTier >= mnemonic.tier && (Stream::kHasSlots || !kTakesTiles<Op>) &&
         (Stream::kWarps == kComputeWarps || !mnemonic.needs_both_units);
}

template <class Op, class Stream>
constexpr bool kHasHandler = [] {
  bool has_any = false;
  for (const Mnemonic& mnemonic : mnemonics_of<Op>()) has_any |= has_handler<Op, Stream>(mnemonic);
  return has_any;
}();

template <class Op>
constexpr bool kAwaitsOperands = requires { requires Op::Gpu::kAwaitsOperands; };

/// The handlers of the operators in `Some`, which have their opcodes in `All`. The gpu.cuh of each must have
/// been included.
template <class Some, class All = BuiltIn>
struct HandlerSet;

template <class... Ops, class All>
struct HandlerSet<OperatorList<Ops...>, All> {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Uop& uop) {
    static_cast<void>(((handles<Ops, Context>(uop.opcode) && (run_one<Ops>(context, uop), true)) || ...));
  }

  /// Whether the handler for an opcode waits for its operands itself.
  __device__ __forceinline__ static bool awaits_operands(Opcode opcode) {
    return ((kAwaitsOperands<Ops> && is_of<Ops>(opcode)) || ...);
  }

  static constexpr bool kHasStores = (op::kStoresOnGpu<Ops> || ...);

  template <class Await>
  __device__ __forceinline__ static void store(const Uop& uop, op::GpuStore& on, Await await) {
    (store_if_own<Ops>(uop, on, await), ...);
  }

  template <class Stream>
  static std::vector<uint32_t> opcodes() {
    std::vector<uint32_t> opcodes;
    (add_opcodes<Ops, Stream>(opcodes), ...);
    return opcodes;
  }

 private:
  /// An operator's mnemonics have consecutive opcodes, and share one copy of its code.
  template <class Op>
  __device__ __forceinline__ static bool is_of(Opcode opcode) {
    return static_cast<uint32_t>(opcode) - All::template kOpcode<Op> < kOpcodeCount<Op>;
  }

  template <class Op, class Context>
  __device__ __forceinline__ static bool handles(Opcode opcode) {
    return kHasHandler<Op, Context> && is_of<Op>(opcode);
  }

  /// A copy that is made of whole words. If the handlers shared one, the compiler would cut each word up as
  /// finely as any of them needs, and join it again for the others. The ptxas of CUDA 13.0 can lose half of
  /// such a word.
  __device__ __forceinline__ static Uop own_copy(const Uop& uop) {
    uint32_t words[sizeof(Uop) / sizeof(uint32_t)];
    memcpy(words, &uop, sizeof uop);
#pragma unroll
    for (uint32_t& word : words) word = ptx::opaque(word);
    Uop copy;
    memcpy(static_cast<void*>(&copy), words, sizeof copy);
    return copy;
  }

  template <class Op, class Context>
  __device__ __forceinline__ static void run_one(Context& context, const Uop& shared) {
    if constexpr (kHasHandler<Op, Context>) {
      const Uop uop = own_copy(shared);
      if constexpr (kIsShort<Op>) {
        op::run_short<Op>(context, uop.as<Applied>());
      } else {
        Op::Gpu::run(context, uop.as<Op>());
      }
    }
  }

  template <class Op, class Await>
  __device__ __forceinline__ static void store_if_own(const Uop& uop, op::GpuStore& on, Await await) {
    if constexpr (op::kStoresOnGpu<Op>) {
      if (static_cast<uint32_t>(uop.opcode) == All::template kStoreOpcode<Op>)
        op::run_store<Op>(uop.memory, on, await);
    }
  }

  template <class Op, class Stream>
  static void add_opcodes(std::vector<uint32_t>& opcodes) {
    if constexpr (op::kStoresOnGpu<Op>) opcodes.push_back(All::template kStoreOpcode<Op>);
    for (uint32_t i = 0; i < mnemonics_of<Op>().size(); ++i) {
      if (has_handler<Op, Stream>(mnemonics_of<Op>()[i])) opcodes.push_back(All::template kOpcode<Op> + i);
    }
  }
};

}  // namespace headrace::ops
