#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "headrace/error.h"
#include "runtime/device.h"

namespace headrace {

/// A device that has no room for some tensors.
class Cramped final : public Device {
 public:
  explicit Cramped(Device& device) : device_(device) {}

  std::string id() const override { return device_.id(); }
  std::string name() const override { return device_.name(); }
  Machine machine() const override { return device_.machine(); }
  uint64_t free_bytes() const override { return free.value_or(device_.free_bytes()); }
  uint64_t allocated_bytes() const override { return device_.allocated_bytes(); }
  double measure_read_ceiling() override { return device_.measure_read_ceiling(); }
  std::unique_ptr<Executable> load(const Program& program, const Bindings& bindings,
                                   const LoadOptions& options) override {
    return device_.load(program, bindings, options);
  }
  std::shared_ptr<Buffer> allocate(const Layout& layout, Residence residence) override {
    if (refuses && refuses(layout)) throw InputError("no room");
    return device_.allocate(layout, residence);
  }

  std::function<bool(const Layout&)> refuses;
  std::optional<uint64_t> free;  // what it says is free, if not the truth

 private:
  Device& device_;
};

}  // namespace headrace
