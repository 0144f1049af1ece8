// Measuring a device, and the mechanisms on it.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bench/ablation.h"
#include "bench/calibrate.h"
#include "device.h"

namespace headrace::python {
namespace {

std::unique_ptr<Job> calibrate(const DeviceHandle& handle) {
  return Job::start([device = handle.device](Job& job) {
    bench::Stopwatch stopwatch(*device, [&] { return job.cancelled(); });
    return bench::calibrate(stopwatch);
  });
}

std::unique_ptr<Job> ablation(const DeviceHandle& handle, const std::filesystem::path& folder) {
  return Job::start([=, device = handle.device](Job& job) {
    bench::Stopwatch stopwatch(*device, [&] { return job.cancelled(); });
    return bench::ablation(stopwatch, llm::read_config(folder));
  });
}

}  // namespace

void bind_bench(nb::module_& module) {
  nb::class_<bench::Figure>(module, "Figure")
      .def_ro("experiment", &bench::Figure::experiment)
      .def_ro("unit", &bench::Figure::unit)
      .def_ro("setting", &bench::Figure::setting)
      .def_ro("value", &bench::Figure::value);
  nb::class_<bench::Calibration>(module, "Calibration")
      .def_ro("description", &bench::Calibration::description)
      .def_ro("worst_error", &bench::Calibration::worst_error);
  module.def("calibrate", &calibrate);
  module.def("ablation", &ablation);
}

}  // namespace headrace::python
