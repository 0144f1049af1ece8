#include "runtime/cuda/external_binder.h"

#include <algorithm>
#include <utility>

#include "isa/operands.h"
#include "isa/require.h"
#include "runtime/cuda/service_kernels.h"

namespace headrace::gpu {
namespace {

/// Enough for a program that serves each layer of a model in turn.
constexpr size_t kVersions = 128;

void upload(std::byte* to, std::span<const std::byte> from, cudaStream_t stream) {
  // The driver takes a copy of this size from pageable memory into the stream without waiting.
  constexpr size_t kPieceBytes = size_t{64} * 1024;
  for (size_t done = 0; done < from.size(); done += kPieceBytes) {
    check(cudaMemcpyAsync(to + done, &from[done], std::min(kPieceBytes, from.size() - done),
                          cudaMemcpyHostToDevice, stream),
          "to upload the addresses of arrays");
  }
}

void copy(ExternalBuffer to, ExternalBuffer from, const Layout& layout, cudaStream_t stream) {
  check(launch_copy(to, from, layout.rows, layout.cols * bytes_of(layout.dtype), stream), "to copy an array");
}

bool is_addressable(const void* data) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data), "to examine an array");
  return attributes.devicePointer == data;
}

}  // namespace

ExternalBinder::ExternalBinder(Card& card, const Program& program, const Bindings& bindings,
                               TensorTables tables)
    : card_(card),
      program_(program),
      tables_(std::move(tables)),
      linked_(linked_tensors(program)),
      maps_bytes_(std::span(tables_.maps()).size_bytes()),
      version_bytes_(round_up(maps_bytes_ + std::span(tables_.tensors()).size_bytes(), sizeof(TensorMap))),
      versions_(kVersions),
      memory_(card, kVersions * version_bytes_, Residence::kDevice) {
  const ContextGuard guard = card.select();  // for the tensor maps
  for (const ExternalUse& use : plan_external_buffers(program, bindings)) {
    const TensorDecl& tensor = program.tensors[use.tensor];
    if (use.is_staged) {
      check(load_copy(), "to load a kernel");
      staged_.push_back({use.tensor, Allocation(card, tensor.layout.bytes(), Residence::kDevice)});
      tables_.point(use.tensor, tensor.name, {staged_.back().padded.get(), tensor.layout.pitch()});
    } else {
      direct_.push_back(use);
    }
  }
}

ExternalBinder::Tables ExternalBinder::recent_tables(std::span<const ExternalBuffer> arrays,
                                                     cudaStream_t stream) {
  const auto memory_of = [&](size_t version) { return memory_.get() + version * version_bytes_; };
  const auto known = std::ranges::find_if(
      versions_, [&](const std::vector<ExternalBuffer>& own) { return std::ranges::equal(own, arrays); });
  if (known != versions_.end()) return tables_in(memory_of(known - versions_.begin()));

  point_at(arrays);
  // The launches that used this version are ahead of its replacement in the stream.
  const size_t version = std::exchange(oldest_, (oldest_ + 1) % kVersions);
  versions_[version].clear();
  upload_tables(memory_of(version), stream);
  versions_[version].assign(arrays.begin(), arrays.end());
  return tables_in(memory_of(version));
}

ExternalBinder::Tables ExternalBinder::lasting_tables(std::span<const ExternalBuffer> arrays) {
  const auto known = std::ranges::find_if(
      lasting_, [&](const Lasting& own) { return std::ranges::equal(own.arrays, arrays); });
  if (known != lasting_.end()) return tables_in(known->version.get());

  point_at(arrays);
  Allocation version(card_, version_bytes_, Residence::kDevice);
  upload_tables(version.get(), card_.stream());
  lasting_.push_back({{arrays.begin(), arrays.end()}, std::move(version)});
  return tables_in(lasting_.back().version.get());
}

void ExternalBinder::stage_inputs(std::span<const ExternalBuffer> arrays, cudaStream_t stream) const {
  for (const auto& [id, padded] : staged_) {
    const TensorDecl& tensor = program_.tensors[id];
    if (tensor.role == Role::kInput)
      copy({padded.get(), tensor.layout.pitch()}, arrays[id], tensor.layout, stream);
  }
}

void ExternalBinder::unstage_results(std::span<const ExternalBuffer> arrays, cudaStream_t stream) const {
  for (const auto& [id, padded] : staged_) {
    const LinkedTensor& tensor = tables_.tensors()[id];
    if (tensor.stored) copy(arrays[id], {padded.get(), tensor.pitch}, tensor.layout, stream);
  }
}

void ExternalBinder::point_at(std::span<const ExternalBuffer> arrays) {
  for (size_t id = 0; id < arrays.size(); ++id) {
    require(!linked_[id] || arrays[id].data == nullptr || is_addressable(arrays[id].data),
            "the link `{}` is in memory that this card cannot address; enable peer access to its card",
            program_.tensors[id].name);
  }
  for (const auto [id, alignment, is_staged] : direct_) {
    const std::string& name = program_.tensors[id].name;
    const auto [data, pitch] = arrays[id];
    require(reinterpret_cast<uintptr_t>(data) % alignment == 0,
            "`{}` starts at {}; expected a multiple of {} bytes on a GPU", name, fmt::ptr(data), alignment);
    require(pitch % alignment == 0, "`{}` has rows {} bytes apart; expected a multiple of {} on a GPU", name,
            pitch, alignment);
    tables_.point(id, name, arrays[id]);
  }
}

void ExternalBinder::upload_tables(std::byte* version, cudaStream_t stream) const {
  upload(version, std::as_bytes(std::span(tables_.maps())), stream);
  upload(version + maps_bytes_, std::as_bytes(std::span(tables_.tensors())), stream);
}

ExternalBinder::Tables ExternalBinder::tables_in(const std::byte* version) const {
  return {reinterpret_cast<const TensorMap*>(version),
          reinterpret_cast<const LinkedTensor*>(version + maps_bytes_)};
}

}  // namespace headrace::gpu
