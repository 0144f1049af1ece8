#include "runtime/cpu/buffer.h"

#include <cstring>
#include <vector>

#include "isa/limits.h"
#include "isa/require.h"

namespace headrace::cpu {
namespace {

/// A larger write waits for the device rather than keep a second copy of its data.
constexpr size_t kMaxQueuedWriteBytes = 4 << 20;

uint64_t checked_bytes(const Layout& layout) {
  const uint64_t rows = uint64_t{layout.planes} * layout.rows;
  require(layout.cols <= kMaxCols && rows <= kMaxRows && layout.total_rows() <= kMaxRows,
          "cannot allocate {} copies of [{}, {}, {}]: the limits are {} rows in all and {} columns",
          layout.copies, layout.planes, layout.rows, layout.cols, kMaxRows, kMaxCols);
  require(layout.bytes() > 0, "cannot allocate an empty tensor");
  return layout.bytes();
}

}  // namespace

HostBuffer::HostBuffer(const Layout& layout, Residence residence, Heap& heap, Workers& workers)
    : Buffer(layout),
      residence_(residence),
      memory_(std::make_shared<Allocation>(heap, checked_bytes(layout))),
      workers_(workers) {}

void HostBuffer::check_rows(uint64_t first_row, size_t bytes) const {
  const uint64_t total = layout().total_rows();
  require(bytes % row_bytes() == 0, "{} bytes are not whole rows of {}", bytes, row_bytes());
  require(first_row <= total && bytes / row_bytes() <= total - first_row,
          "{} rows from row {} are outside a buffer of {}", bytes / row_bytes(), first_row, total);
}

void HostBuffer::write(uint64_t first_row, std::span<const std::byte> data) {
  check_rows(first_row, data.size());
  const auto put = [first = row(first_row), pitch = layout().pitch(),
                    width = row_bytes()](std::span<const std::byte> rows) {
    for (size_t i = 0; i < rows.size() / width; ++i) std::memcpy(first + i * pitch, &rows[i * width], width);
  };
  if (data.size() > kMaxQueuedWriteBytes) workers_.drain();
  if (workers_.is_idle()) {
    put(data);
  } else {
    workers_.post([put, alive = memory_, copy = std::vector(data.begin(), data.end())] { put(copy); });
  }
}

void HostBuffer::read(uint64_t first_row, std::span<std::byte> data) {
  check_rows(first_row, data.size());
  if (residence_ == Residence::kDevice) workers_.drain();
  for (size_t at = 0; at < data.size(); at += row_bytes()) {
    std::memcpy(&data[at], row(first_row++), row_bytes());
  }
}

void HostBuffer::fill_random(uint64_t seed, float mean, float deviation) {
  const Layout shape = layout();
  require(shape.dtype != DType::kI32, "only a bf16 or f32 tensor can be filled with random values");
  workers_.drain();
  workers_.parallel_for([&](uint32_t thread) {
    const uint64_t end = shape.total_rows() * (thread + 1) / workers_.size();
    for (uint64_t number = shape.total_rows() * thread / workers_.size(); number < end; ++number) {
      std::byte* first = row(number);
      for (uint32_t col = 0; col < shape.cols; ++col) {
        const float value = random_value(seed, number * shape.cols + col, mean, deviation);
        if (shape.dtype == DType::kBf16) {
          reinterpret_cast<uint16_t*>(first)[col] = to_bf16(value);
        } else {
          reinterpret_cast<float*>(first)[col] = value;
        }
      }
    }
  });
}

void HostBuffer::poison_padding() {
  const size_t padding = layout().pitch() - row_bytes();
  if (padding == 0) return;
  for (uint64_t number = 0; number < layout().total_rows(); ++number) {
    poison(row(number) + row_bytes(), padding);
  }
}

}  // namespace headrace::cpu
