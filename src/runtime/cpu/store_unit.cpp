// A store unit copies one stream's results to global memory, signals, and takes part in closing steps.
#include <atomic>
#include <cstring>

#include "runtime/cpu/core.h"

namespace headrace::cpu {
namespace {

void write_handoff(const std::byte* from, std::byte* to, std::byte* next_copy, uint32_t bytes) {
  for (uint32_t at = 0; at < bytes; at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, from + at, sizeof word);
    // The release pairs with the acquire in read_handoff. The step's closing publishes the marks.
    std::atomic_ref(*reinterpret_cast<uint32_t*>(to + at))
        .store(word == kUnwritten ? kWrittenNan : word, std::memory_order_release);
  }
  for (uint32_t at = 0; at < bytes; at += sizeof(uint32_t)) {
    std::atomic_ref(*reinterpret_cast<uint32_t*>(next_copy + at))
        .store(kUnwritten, std::memory_order_relaxed);
  }
}

Task store(Core& core, Unit& unit, Stream& stream, const Order& order, std::vector<uint32_t>& rows) {
  const MemoryFields& fields = order.uop->memory;
  const Tensor& tensor = core.globals.tensors[fields.tensor];

  // The index is read before the token comes, so a program that needs the opposite order fails here too.
  rows.clear();
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const std::optional<uint32_t> resolved = resolve_row(core, unit, order, row);
    if (!resolved) co_await core.fault(unit, Obstacle::kBadIndex);
    rows.push_back(*resolved);
  }

  co_await unit.until(Obstacle::kResult, [&] { return stream.tokens >= order.uop->recv; });
  stream.tokens -= order.uop->recv;

  const auto target = [&](uint64_t step, uint32_t row) {
    return tensor.at(step, order.origin.plane, rows[row], order.origin.col);
  };
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const auto* from = core.at(fields.place).row<std::byte>(row);
    if (order.uop->opcode == Opcode::kStoreHandoff) {
      write_handoff(from, target(order.step, row), target(order.step + 1, row), moved_bytes(fields));
    } else {
      std::memcpy(target(order.step + fields.next, row), from, moved_bytes(fields));
    }
  }
  ++stream.stores_done;

  if (fields.signal == kNone) co_return;
  if (core.temper == Temper::kHostile) co_await unit.yield(Obstacle::kNothing);
  ++core.globals.counters[fields.signal][order.origin.plane];
}

}  // namespace

Task run_store_unit(Core& core, Unit& unit, Stream& stream) {
  Globals& globals = core.globals;
  std::vector<uint32_t> rows;
  for (;; stream.stores.pop()) {
    co_await next_order(core, unit, stream.stores);
    if (stream.stores.empty()) co_return;
    const Order& order = stream.stores.front();
    unit.record = order.record();

    co_await core.previous_step(unit, order.step);
    if (order.uop != nullptr) {
      co_await store(core, unit, stream, order, rows);
    } else if (++globals.step_ends == (order.step + 1) * globals.store_units()) {
      globals.on_close(order.step + 1);
    }
  }
}

}  // namespace headrace::cpu
