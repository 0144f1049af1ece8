#include "trace/synthetic.h"

#include "runtime/report.h"
#include "runtime/rig.h"

namespace headrace::trace {

Recording synthetic(uint32_t epoch) {
  Recording recording{.device = "a \"made-up\" <card>", .read_ceiling = 10.24, .program = program_of(R"(
slots 2
in_flight_bytes 16384
arena_bytes 2048
input x bf16[1, 64]
input w bf16[32, 64] tile=8x64
output y f32[2, 1, 32]
handoff h f32[2, 1, 32] copies=2
core 0
memory
  load x[:, :] to=bf16@0 flow=1 send
  load.tiles w[:, :] block=32 send
  store.handoff h[0, :, :] from=f32@128 recv
compute 0
  matvec out=f32@128 x=bf16@0 scratch=f32@256 rows=1 cols=32 k=64 block=32 recv send
core 1
memory
  load.handoff h[0, :, :] to=f32@0 send
  store y[1, :, :] from=f32@128 recv
compute 0
  add out=f32@128 a=f32@0 b=f32@0 rows=1 cols=32 recv send
)")};
  recording.step.units.resize(2 * kUnitsPerCore);
  const auto add = [&](uint32_t core, uint32_t unit, TraceEvent event) {
    for (uint32_t* time : {&event.issue, &event.ready, &event.finish}) *time += epoch;
    recording.step.units[core * kUnitsPerCore + unit].push_back(event);
  };
  add(0, kControlUnit, {.pc = 0, .entries = 1, .issue = 0, .ready = 10, .finish = 20});
  add(0, kControlUnit, {.pc = 1, .entries = 4, .issue = 20, .ready = 30, .finish = 1600});
  add(0, kControlUnit, {.pc = 2, .issue = 1600, .ready = 1610, .finish = 1610});
  add(0, kFirstLoadUnit + 1, {.pc = 0, .entries = 1, .issue = 10, .ready = 100, .finish = 200});
  add(0, kFirstLoadUnit, {.pc = 1, .entries = 4, .issue = 30, .ready = 40, .finish = 1650, .stalled = 1570});
  add(0, kFirstComputeUnit, {.entries = 5, .issue = 0, .ready = 1000, .finish = 2200, .stalled = 300});
  add(0, kFirstStoreUnit, {.pc = 2, .issue = 1620, .ready = 2250, .finish = 2300});

  add(1, kControlUnit, {.pc = 0, .entries = 1, .issue = 0, .ready = 10, .finish = 20});
  add(1, kControlUnit, {.pc = 1, .plane = 1, .issue = 20, .ready = 30, .finish = 30});
  add(1, kFirstLoadUnit, {.pc = 0, .entries = 1, .issue = 15, .ready = 20, .finish = 3000});
  add(1, kFirstComputeUnit, {.entries = 1, .issue = 0, .ready = 3100, .finish = 3500});
  add(1, kFirstStoreUnit, {.pc = 1, .plane = 1, .issue = 35, .ready = 3550, .finish = 3600});
  return recording;
}

}  // namespace headrace::trace
