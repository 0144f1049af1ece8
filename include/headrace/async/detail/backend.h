// The host's side of a run, which is compiled into the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "headrace/async/detail/run.h"
#include "headrace/async/options.h"

namespace headrace::async::detail {

/// The executors' code for one root task: a kernel, or on the CPU a ThreadEntry.
using Entry = const void*;
using ThreadEntry = void(const Plan& plan, uint32_t index, std::byte* slots);

/// A µop program whose launches have executors too.
class Companion {
 public:
  virtual ~Companion() = default;

  virtual uint32_t executors() const = 0;
  virtual std::span<std::byte> tensor(std::string_view name) const = 0;
  virtual void* counter(std::string_view dependency, uint32_t plane) const = 0;
  /// Returns the program's report, which is empty unless it ended early.
  virtual std::string run(const Plan& plan, uint32_t steps) = 0;
};

/// Memory and executors. Its operations take effect in order.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual uint32_t default_executors() const = 0;
  /// Zeroed, aligned to 128 bytes, and kept as long as the back end.
  virtual void* allocate(size_t bytes) = 0;
  virtual void zero(void* data, size_t bytes) = 0;
  /// Either way. The host's bytes are free, or filled, on return.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void run(const Plan& plan, Entry entry) = 0;
};

std::unique_ptr<Backend> open_threads();
std::unique_ptr<Backend> open_warps();

/// Lays out the runs of one back end, and turns their failures into exceptions.
class Host {
 public:
  static constexpr size_t kCallBytes = 1024;

  Host(std::unique_ptr<Backend> backend, const Options& options);

  Backend& backend() const { return *backend_; }
  const Options& options() const { return options_; }

  /// `call` goes to the executors, and comes back with its result.
  void run(Entry entry, uint32_t roots, std::span<std::byte> call);
  void run(Companion& companion, uint32_t steps, std::span<std::byte> call);

 private:
  Plan begin(uint32_t executors, uint32_t roots, std::span<const std::byte> call);
  void end(const Plan& plan, std::span<std::byte> call, const std::string& program_report);

  std::unique_ptr<Backend> backend_;
  Options options_;
  std::byte* arena_ = nullptr;
  std::byte* shared_ = nullptr;  // the call, the status, and the tables of `room_` executors
  uint32_t room_ = 0;
};

/// Each takes a host of its own kind. `handled` has the compute opcodes for which the kernel has handlers.
std::unique_ptr<Companion> load_beside_threads(Host& host, std::string_view text, Entry entry);
std::unique_ptr<Companion> load_beside_warps(Host& host, std::string_view text, Entry entry,
                                             std::span<const uint32_t> handled);

}  // namespace headrace::async::detail
