#include "runtime/cpu/buffer.h"

#include <cstring>
#include <vector>

#include "formats/pack.h"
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
  require(!is_packed(layout().encoding), "a tensor that is packed as {} cannot be read or written by rows",
          name_of(layout().encoding));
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

void HostBuffer::pack(const formats::Source& source, uint64_t first_row, uint32_t first_col) {
  const formats::Packing packing(source, layout(), data(), first_row, first_col);
  workers_.drain();
  workers_.parallel_for([&](uint32_t thread) {
    const auto share = ceil_div<uint64_t>(packing.atoms, workers_.size());
    flaws_ |= formats::pack_on_host(packing, thread * share, std::min((thread + 1) * share, packing.atoms));
  });
}

void HostBuffer::poison_padding() {
  const size_t padding = is_packed(layout().encoding) ? 0 : layout().pitch() - row_bytes();
  if (padding == 0) return;
  for (uint64_t number = 0; number < layout().total_rows(); ++number) {
    poison(row(number) + row_bytes(), padding);
  }
}

}  // namespace headrace::cpu
