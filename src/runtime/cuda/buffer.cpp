#include "runtime/cuda/buffer.h"

#include <algorithm>
#include <vector>

#include "isa/require.h"
#include "runtime/cuda/service_kernels.h"

namespace headrace::gpu {

size_t CudaBuffer::count_rows(uint64_t first_row, size_t bytes) const {
  const size_t rows = bytes / row_bytes();
  ensure(bytes % row_bytes() == 0 && first_row + rows <= layout().total_rows(),
         "a transfer is whole rows of its buffer");
  return rows;
}

void CudaBuffer::copy(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t rows) const {
  check(to_pitch == from_pitch
            ? cudaMemcpyAsync(to, from, rows * row_bytes(), cudaMemcpyDefault, card_.stream())
            : cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, row_bytes(), rows, cudaMemcpyDefault,
                                card_.stream()),
        "to copy a tensor");
}

void CudaBuffer::write(uint64_t first_row, std::span<const std::byte> data) {
  // The driver takes a small, contiguous copy from pageable memory into the stream without waiting.
  constexpr size_t kSmallBytes = size_t{64} * 1024;
  const size_t rows = count_rows(first_row, data.size()), pitch = layout().pitch();
  std::byte* const to = this->data() + first_row * pitch;
  if (residence_ == Residence::kHost) card_.synchronize();
  if (pitch == row_bytes() || rows * pitch > kSmallBytes)
    return copy(to, pitch, data.data(), row_bytes(), rows);

  std::vector<std::byte> padded(rows * pitch);
  for (size_t row = 0; row < rows; ++row)
    std::copy_n(&data[row * row_bytes()], row_bytes(), &padded[row * pitch]);
  check(cudaMemcpyAsync(to, padded.data(), padded.size(), cudaMemcpyDefault, card_.stream()),
        "to copy a tensor");
}

void CudaBuffer::read(uint64_t first_row, std::span<std::byte> data) {
  const size_t rows = count_rows(first_row, data.size()), pitch = layout().pitch();
  const std::byte* const from = this->data() + first_row * pitch;
  if (residence_ == Residence::kHost) {
    for (size_t row = 0; row < rows; ++row)
      std::copy_n(from + row * pitch, row_bytes(), &data[row * row_bytes()]);
    return;
  }
  copy(data.data(), row_bytes(), from, pitch, rows);
  card_.synchronize();
}

void CudaBuffer::fill_random(uint64_t seed, float mean, float deviation) {
  ensure(layout().dtype != DType::kI32, "only floats are filled at random");
  check(launch_fill_random(data(), layout(), seed, mean, deviation, card_.stream()), "to fill a tensor");
  if (residence_ == Residence::kHost) card_.synchronize();
}

}  // namespace headrace::gpu
