#include "llm/decode.h"

#include "isa/require.h"
#include "llm/architecture.h"

namespace headrace::llm {

Decode::Decode(Model& model, uint32_t batch)
    : batch_(batch),
      vocab_(model.config().vocab),
      pipeline_(model, decode_graph(model.config(), model.capacity(), batch), model.traces()) {}

void Decode::run(std::span<const Row> rows, uint32_t steps, const Listener& listener,
                 std::vector<float>* logits) {
  ensure(rows.size() == batch_, "every row of the batch has a sequence");
  std::vector<uint32_t> starts;
  std::vector<int32_t> tokens;
  std::vector<ops::SampleSettings> settings;
  for (uint32_t i = 0; i < batch_; ++i) {
    Sequence& sequence = *rows[i].sequence;
    sequence.reserve(sequence.length() + steps);
    pipeline_.write_pages(i, sequence);
    starts.push_back(sequence.length());
    tokens.push_back(rows[i].token);
    settings.push_back(rows[i].settings);
  }
  pipeline_.write(tensors::kTokens, tokens);
  pipeline_.write(tensors::kSettings, std::as_bytes(std::span(settings)));

  const auto prepare = [&](uint32_t first, uint32_t count) {
    std::vector<int32_t> positions;
    std::vector<int32_t> slots;
    for (uint32_t step = first; step < first + count; ++step) {
      for (uint32_t i = 0; i < batch_; ++i) {
        positions.push_back(static_cast<int32_t>(starts[i] + step));
        slots.push_back(rows[i].sequence->slot(starts[i] + step));
      }
    }
    pipeline_.write(tensors::kPositions, positions);
    pipeline_.write(tensors::kSlots, slots);
  };
  const auto collect = [&](uint32_t step) {
    for (uint32_t i = 0; i < batch_; ++i) rows[i].sequence->append(tokens[i]);
    pipeline_.read(tensors::kSampled, std::as_writable_bytes(std::span(tokens)));
    for (uint32_t i = 0; i < batch_; ++i) {
      // The next step would report this too, but only as an index outside the embedding table.
      if (tokens[i] != ops::kNoToken) continue;
      throw DeviceError(
          fmt::format("the logits at position {} are not finite: a weight is NaN or infinite, or an "
                      "activation overflowed",
                      starts[i] + step));
    }
    if (logits != nullptr) {
      const size_t count = size_t{batch_} * vocab_;
      logits->resize(logits->size() + count);
      pipeline_.read(tensors::kLogits, std::as_writable_bytes(std::span(*logits).last(count)));
    }
    return listener(tokens);
  };
  pipeline_.run({.steps = steps, .lockstep = logits != nullptr, .prepare = prepare, .collect = collect});
}

std::vector<float> Decode::logits(std::span<const Row> rows) {
  std::vector<float> result;
  run(rows, 1, [](std::span<const int32_t>) { return true; }, &result);
  return result;
}

}  // namespace headrace::llm
