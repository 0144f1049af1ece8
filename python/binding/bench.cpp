// Measuring a device, and the mechanisms on it.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bench/ablation.h"
#include "bench/calibrate.h"
#include "bench/lora.h"
#include "bench/overlap.h"
#include "bench/tune.h"
#include "bench/workload.h"
#include "device.h"
#include "engine/target.h"
#include "models/capacity.h"
#include "models/encodings.h"
#include "runtime/open.h"

namespace headrace::python {
namespace {

/// Starts `work(stopwatch)`, with one that stops when the job is cancelled.
template <class Work>
std::unique_ptr<Job> start_timing(const DeviceHandle& handle, Work work) {
  return Job::start([device = handle.device, work = std::move(work)](Job& job) {
    bench::Stopwatch stopwatch(*device, [&] { return job.cancelled(); });
    return work(stopwatch);
  });
}

llm::Config config_on(const Device& device, const std::filesystem::path& folder, const std::string& weights,
                      const std::string& kv_cache) {
  return llm::with_encodings(llm::with_kv_cache(llm::read_config(folder), kv_cache), weights,
                             device.id() != "cpu");
}

std::unique_ptr<Job> calibrate(const DeviceHandle& handle) { return start_timing(handle, &bench::calibrate); }

std::unique_ptr<Job> ablation(const DeviceHandle& handle, const std::filesystem::path& folder) {
  return start_timing(handle, [=](bench::Stopwatch& stopwatch) {
    return bench::ablation(stopwatch, llm::read_config(folder));  // its rival kernels read row-major weights
  });
}

std::unique_ptr<Job> bench_lora(const DeviceHandle& handle, const std::filesystem::path& folder,
                                const std::string& weights, const std::string& kv_cache, uint32_t batch,
                                uint32_t rank) {
  return start_timing(handle, [=](bench::Stopwatch& stopwatch) {
    return bench::bench_lora(stopwatch, config_on(stopwatch.device(), folder, weights, kv_cache), batch,
                             rank);
  });
}

std::unique_ptr<Job> measure_rate(const DeviceHandle& handle, const bench::Workload& work,
                                  const std::optional<std::filesystem::path>& schedule, bool traced) {
  return start_timing(handle, [=](bench::Stopwatch& stopwatch) {
    return bench::measure_rate(
        stopwatch, work, schedule ? std::optional(llm::read_schedule(*schedule)) : std::nullopt, traced);
  });
}

std::unique_ptr<Job> tune(const DeviceHandle& handle, const bench::Workload& work) {
  return start_timing(handle, [=](bench::Stopwatch& stopwatch) {
    return bench::tune(stopwatch, work, llm::costs_of(stopwatch.device()));
  });
}

std::unique_ptr<Job> bench_overlap(const DeviceHandle& handle, bool keeps_trace) {
  return start_timing(handle, [=](bench::Stopwatch& stopwatch) {
    const std::string id = stopwatch.device().id();
    if (id == "cpu") return bench::bench_overlap(stopwatch, nullptr, keeps_trace);
    const std::unique_ptr<Device> again = open_device(id, 0).device;
    bench::Stopwatch second(*again);
    return bench::bench_overlap(stopwatch, &second, keeps_trace);
  });
}

std::unique_ptr<Job> simulate_overlap(const std::optional<std::filesystem::path>& description) {
  return Job::start([=](Job& /*job*/) {
    return bench::OverlapBench{
        bench::simulate_overlap(description ? llm::read_costs(*description) : Costs::npu())};
  });
}

void bind_overlap(nb::module_& module) {
  nb::class_<bench::Way>(module, "Way")
      .def_ro("name", &bench::Way::name)
      .def_ro("sharing", &bench::Way::sharing)
      .def_ro("us", &bench::Way::us)
      .def_ro("predicted_us", &bench::Way::predicted_us);
  nb::class_<bench::Contest>(module, "Contest")
      .def_ro("name", &bench::Contest::name)
      .def_ro("alone_us", &bench::Contest::alone_us)
      .def_ro("ways", &bench::Contest::ways);
  nb::class_<bench::Latency>(module, "Latency")
      .def_ro("name", &bench::Latency::name)
      .def_ro("short_us", &bench::Latency::short_us)
      .def_ro("step_us", &bench::Latency::step_us);
  nb::class_<bench::OverlapBench>(module, "OverlapBench")
      .def_ro("contests", &bench::OverlapBench::contests)
      .def_ro("latencies", &bench::OverlapBench::latencies)
      .def_ro("both_busy", &bench::OverlapBench::both_busy)
      .def_ro("trace", &bench::OverlapBench::trace);
  module.def("bench_overlap", &bench_overlap);
  module.def("simulate_overlap", &simulate_overlap, nb::arg("description").none());
}

void bind_workloads(nb::module_& module) {
  nb::class_<bench::Workload>(module, "Workload")
      .def_static("gemm",
                  [](uint32_t m, uint32_t n, uint32_t k, bool is_tf32) {
                    return bench::gemm(m, n, k, is_tf32 ? DType::kF32 : DType::kBf16);
                  })
      .def_static("attention", &bench::causal_attention)
      .def_static("prefill", [](const DeviceHandle& handle, const std::filesystem::path& folder,
                                const std::string& weights, const std::string& kv_cache, uint32_t rows) {
        // The last layer has only its keys and values, and the others are alike.
        return bench::prefill_step(config_on(*handle.device, folder, weights, kv_cache), rows, 3);
      });
  nb::class_<bench::Rate>(module, "Rate")
      .def_ro("ms", &bench::Rate::ms)
      .def_ro("tflops", &bench::Rate::tflops)
      .def_ro("is_tuned", &bench::Rate::is_tuned)
      .def_ro("trace", &bench::Rate::trace);
  nb::class_<bench::Tuning>(module, "Tuning")
      .def_ro("schedule", &bench::Tuning::schedule)
      .def_ro("untuned_ns", &bench::Tuning::untuned_ns)
      .def_ro("tuned_ns", &bench::Tuning::tuned_ns)
      .def_ro("weighed", &bench::Tuning::weighed)
      .def_ro("timed", &bench::Tuning::timed);
  module.def("measure_rate", &measure_rate, nb::arg("device"), nb::arg("work"), nb::arg("schedule").none(),
             nb::arg("traced"));
  module.def("tune", &tune);
  module.def("tuned_path", [](const DeviceHandle& handle, const bench::Workload& work) {
    const std::filesystem::path path = llm::tuned_path(*handle.device, work.shape);
    return path.empty() ? std::nullopt : std::optional(path);
  });
}

}  // namespace

void bind_bench(nb::module_& module) {
  bind_overlap(module);
  bind_workloads(module);
  nb::class_<bench::Figure>(module, "Figure")
      .def_ro("experiment", &bench::Figure::experiment)
      .def_ro("unit", &bench::Figure::unit)
      .def_ro("setting", &bench::Figure::setting)
      .def_ro("value", &bench::Figure::value);
  nb::class_<bench::Calibration>(module, "Calibration")
      .def_ro("description", &bench::Calibration::description)
      .def_ro("worst_error", &bench::Calibration::worst_error);
  nb::class_<bench::MixTimes>(module, "MixTimes")
      .def_ro("rows", &bench::MixTimes::rows)
      .def_ro("step_ms", &bench::MixTimes::step)
      .def_ro("fixed_step_ms", &bench::MixTimes::fixed_step)
      .def_ro("alone_ms", &bench::MixTimes::alone)
      .def_ro("fixed_alone_ms", &bench::MixTimes::fixed_alone);
  nb::class_<bench::LoraBench>(module, "LoraBench")
      .def_ro("base_step_ms", &bench::LoraBench::base_step)
      .def_ro("mixes", &bench::LoraBench::mixes);
  module.def("bench_lora", &bench_lora);
  module.def("calibrate", &calibrate);
  module.def("ablation", &ablation);
}

}  // namespace headrace::python
