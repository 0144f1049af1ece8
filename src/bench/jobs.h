// Independent graphs to run together. The sizes below hold from 16 cores on; fewer get smaller jobs.
#pragma once

#include <string>
#include <vector>

#include "graph/together.h"

namespace headrace::bench {

struct JobSet {
  std::string name;
  std::vector<NamedGraph> jobs;
};

class JobSets {
 public:
  /// The rows of a softmax's input, and of a matvec's weights.
  struct Rows {
    uint32_t softmax = 0, stream = 0;
  };

  explicit JobSets(uint32_t cores) : side_(cores >= 16 ? 4096 : 256) {}

  /// 4096³, in bf16.
  NamedGraph gemm() const;
  NamedGraph softmax(uint32_t rows) const;
  NamedGraph stream(uint32_t rows) const;

  /// A first guess at the rows with which each takes as long as the GEMM.
  Rows usual_rows() const { return {4 * side_, 16 * side_}; }

  /// The GEMM beside each of the others, 64 branches of a 256³ GEMM and SiLU, and the first three together.
  std::vector<JobSet> contests(const Rows& rows) const;

  /// A GEMM and a softmax of one task each, whose time is nearly all overhead.
  static JobSet least();

  /// A chain of four small matmuls, the last of which is `short.y`, beside a long matvec.
  JobSet short_beside_long(uint32_t long_rows) const;

 private:
  uint32_t side_;
};

}  // namespace headrace::bench
