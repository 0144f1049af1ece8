#include "bench/jobs.h"

#include <fmt/format.h>

#include "ops/elementwise/op.h"
#include "ops/matmul/op.h"
#include "ops/softmax/op.h"

namespace headrace::bench {
namespace {

using enum DType;

/// A graph whose tensors' names start with its own, so that it shares no tensor with another.
class Job {
 public:
  explicit Job(std::string name) : job_{.name = std::move(name)} {}

  Graph& graph() { return job_.graph; }

  Value input(const std::string& name, uint32_t rows, uint32_t cols) {
    return graph().input(job_.name + "." + name, {.rows = rows, .cols = cols});
  }

  Value times(Value x, const std::string& weights, uint32_t cols) {
    return graph().named(weights + "_product",
                         ops::matmul(graph(), x, input(weights, cols, graph()[x].shape.cols), kBf16));
  }

  NamedGraph yielding(Value result) {
    graph().output(job_.name + ".y", graph().named("y", result));
    return std::move(job_);
  }

 private:
  NamedGraph job_;
};

NamedGraph matmul_of(const std::string& name, uint32_t m, uint32_t n, uint32_t k) {
  Job job(name);
  return job.yielding(job.times(job.input("x", m, k), "w", n));
}

NamedGraph softmax_of(uint32_t rows, uint32_t cols) {
  Job job("softmax");
  return job.yielding(ops::softmax(job.graph(), job.input("x", rows, cols), kBf16));
}

NamedGraph branch(uint32_t number, uint32_t side) {
  Job job(fmt::format("branch{}", number));
  const Value hidden = job.times(job.input("x", side, side), "w", side);
  return job.yielding(ops::swiglu(job.graph(), hidden, job.input("scale", 1, side), kBf16));
}

}  // namespace

NamedGraph JobSets::gemm() const { return matmul_of("gemm", side_, side_, side_); }
NamedGraph JobSets::softmax(uint32_t rows) const { return softmax_of(rows, side_); }
NamedGraph JobSets::stream(uint32_t rows) const { return matmul_of("stream", 1, rows, side_); }

std::vector<JobSet> JobSets::contests(const Rows& rows) const {
  JobSet branches{"branches"};
  for (uint32_t number = 0; number < side_ / 64; ++number)
    branches.jobs.push_back(branch(number, std::max(side_ / 16, 64U)));
  return {{"gemm+softmax", {gemm(), softmax(rows.softmax)}},
          {"gemm+stream", {gemm(), stream(rows.stream)}},
          std::move(branches),
          {"all three", {gemm(), softmax(rows.softmax), stream(rows.stream)}}};
}

JobSet JobSets::least() { return {"overhead", {matmul_of("gemm", 128, 128, 64), softmax_of(1, 64)}}; }

JobSet JobSets::short_beside_long(uint32_t long_rows) const {
  constexpr uint32_t kWidth = 256;
  Job job("short");
  Value x = job.input("x", 1, kWidth);
  for (const char* weights : {"a", "b", "c", "d"}) x = job.times(x, weights, kWidth);
  return {"short beside long", {job.yielding(x), stream(long_rows)}};
}

}  // namespace headrace::bench
