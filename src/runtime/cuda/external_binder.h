#pragma once

#include <span>
#include <vector>

#include "runtime/cuda/driver.h"
#include "runtime/cuda/tensor_tables.h"
#include "runtime/external_plan.h"

namespace headrace::gpu {

/// Points a launch at the caller's buffers. The kernel finds tensors through its tables, and the card keeps a
/// *version* of those for each recent set of arrays, so that a launch with known arrays uploads nothing.
class ExternalBinder {
 public:
  /// `program` must outlive this object. Throws as plan_external_buffers() does.
  ExternalBinder(Card& card, const Program& program, const Bindings& bindings, TensorTables tables);

  struct Tables {
    const TensorMap* maps;
    const LinkedTensor* tensors;
  };

  /// For the next launch in `stream`, which must be ordered after all earlier launches.
  Tables recent_tables(std::span<const ExternalBuffer> arrays, cudaStream_t stream);
  /// For a launch that is captured. They last as long as this object, and are uploaded in the card's stream.
  Tables lasting_tables(std::span<const ExternalBuffer> arrays);

  /// These copy ragged arrays to padded buffers, and back.
  void stage_inputs(std::span<const ExternalBuffer> arrays, cudaStream_t stream) const;
  void unstage_results(std::span<const ExternalBuffer> arrays, cudaStream_t stream) const;

 private:
  struct Staged {
    size_t id;
    Allocation padded;
  };

  struct Lasting {
    std::vector<ExternalBuffer> arrays;
    Allocation version;
  };

  /// Checks the arrays, and points `tables_` at them.
  void point_at(std::span<const ExternalBuffer> arrays);
  void upload_tables(std::byte* version, cudaStream_t stream) const;
  Tables tables_in(const std::byte* version) const;

  Card& card_;
  const Program& program_;
  TensorTables tables_;
  std::vector<bool> linked_;
  std::vector<ExternalUse> direct_;
  std::vector<Staged> staged_;
  size_t maps_bytes_, version_bytes_;
  std::vector<std::vector<ExternalBuffer>> versions_;  // the arrays of each; empty while it is unused
  size_t oldest_ = 0;
  Allocation memory_;
  std::vector<Lasting> lasting_;
};

}  // namespace headrace::gpu
