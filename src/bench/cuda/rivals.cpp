#include "bench/cuda/rivals.h"

#include <algorithm>
#include <span>

#include "bench/cuda/kernels.h"
#include "isa/footprint.h"
#include "runtime/cuda/buffer.h"
#include "runtime/cuda/executable.h"

namespace headrace::bench {
namespace {

std::unique_ptr<Executable> load(const Program& program, const Bindings& bindings, const void* kernel) {
  const auto* buffer = dynamic_cast<const gpu::CudaBuffer*>(bindings.begin()->second.get());
  if (buffer == nullptr) return nullptr;
  return std::make_unique<gpu::CudaExecutable>(buffer->card(), program, bindings, LoadOptions{}, kernel);
}

bool is_same(Place a, Place b) { return a.offset() == b.offset(); }

/// Makes `fused`, a copy of the first of `uops`, do the work of some that follow. Returns how many it stands
/// for. `spare` is room for a second scratch.
size_t fuse_first(std::span<const Uop> uops, Place spare, ComputeFields& fused) {
  const auto is = [&](size_t i, Opcode opcode) {
    return i < uops.size() && uops[i].opcode == opcode &&
           (i == 0 || (uops[i - 1].send == 0 && uops[i].recv == 0));
  };
  if (!is(0, Opcode::kMatvec) || fused.rows != 1 || fused.cols > fused.block || fused.streamed != 0) return 1;

  if (is(1, Opcode::kAdd) && is_same(uops[1].compute.b, fused.out)) {
    fused.select = kAddTo;
    fused.b = uops[1].compute.a;
    return 2;
  }
  if (is(1, Opcode::kRope) && is_same(uops[1].compute.a, fused.out) && uops[1].compute.streamed != 0) {
    const ComputeFields& rope = uops[1].compute;
    fused.select = kRotate;
    fused.b = rope.b;
    fused.scalar = bits_as<float>(rope.c);
    fused.first = rope.block / 8;
    fused.last = rope.depth / 8;
    return 2;
  }
  if (is(1, Opcode::kMatvec) && is(2, Opcode::kSwiglu) && is_same(uops[1].compute.a, fused.a) &&
      is_same(uops[2].compute.a, fused.out) && is_same(uops[2].compute.b, uops[1].compute.out)) {
    fused.select = kGate;
    fused.b = spare;
    return 3;
  }
  return 1;
}

std::vector<Uop> fuse_by_hand(std::span<const Uop> uops, Place spare) {
  std::vector<Uop> fused;
  while (!uops.empty()) {
    Uop& uop = fused.emplace_back(uops[0]);
    const size_t count = uop.kind() == UopKind::kCompute ? fuse_first(uops, spare, uop.compute) : 1;
    if (count > 1) {
      uop.compute.out = uops[count - 1].compute.out;
      uop.send = uops[count - 1].send;
    }
    uops = uops.subspan(count);
  }
  link_loops(fused);
  return fused;
}

}  // namespace

std::unique_ptr<Executable> load_hand_fused(const Program& program, const Bindings& bindings) {
  Program fused = program;
  for (CoreProgram& core : fused.cores) {
    core.compute[0] = fuse_by_hand(core.compute[0], {DType::kF32, program.arena_bytes, 0});
    // The arena grows only as far as it must, since a slot more or less would be a second switch.
    for (const Uop& uop : core.compute[0]) {
      if (uop.opcode != Opcode::kMatvec || uop.compute.select != kGate) continue;
      fused.arena_bytes =
          std::max(fused.arena_bytes, program.arena_bytes + matvec_scratch_bytes(1, uop.compute.block));
    }
  }
  if (fused == program) return nullptr;
  fused.slots = std::min(fused.slots, (Machine::hopper().local_bytes - fused.arena_bytes) / fused.slot_bytes);
  return load(fused, bindings, hand_fused_kernel());
}

std::unique_ptr<Executable> load_single_loop(const Program& program, const Bindings& bindings) {
  return load(program, bindings, single_loop_kernel());
}

}  // namespace headrace::bench
