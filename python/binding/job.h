// Engine work on a thread of its own. It never takes the interpreter lock: tokens go into a queue that
// Python empties at its own pace, and Python's main thread stays free to handle signals.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace headrace::python {

namespace nb = nanobind;

class Job {
 public:
  /// Runs `work(job)`, which must hold no Python object. Its result is converted when Python asks for it.
  template <class Work>
  static std::unique_ptr<Job> start(Work work) {
    return std::make_unique<Job>([work = std::move(work)](Job& job) -> Result {
      return [value = work(job)]() mutable { return nb::cast(std::move(value)); };
    });
  }

  using Result = std::function<nb::object()>;
  explicit Job(std::function<Result(Job&)> work);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  // For the work. Once cancelled, it should throw Interrupted.
  bool cancelled() const { return cancelled_; }
  void push(int32_t token);

  // For Python.
  /// The new tokens, and whether the work has ended. Waits for either, but briefly.
  std::pair<std::vector<int32_t>, bool> poll();
  /// Waits for the work to leave. Returns the report of what the device was waiting for, if it was cut short.
  std::string cancel();
  /// What the work returned or threw. Call it once, after the work has ended.
  nb::object result();

 private:
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int32_t> tokens_;
  bool ended_ = false;
  // The thread writes the next three before it sets `ended_`.
  Result result_;
  std::exception_ptr error_;
  std::string report_;
  std::thread thread_;
};

void bind_job(nb::module_& module);
void bind_llm(nb::module_& module);
void bind_service(nb::module_& module);
void bind_program(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_bench(nb::module_& module);
void bind_trace(nb::module_& module);

}  // namespace headrace::python
