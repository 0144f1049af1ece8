// A model that serves many requests at once.
#include "llm/service.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "isa/require.h"
#include "job.h"
#include "runtime/open.h"

namespace headrace::python {
namespace {

using llm::Event;
using llm::Shaping;
using std::filesystem::path;
using Status = llm::Service::Status;

struct Served {
  Served(const path& folder, LLMOptions options, uint32_t rows, const llm::Adapters& adapters, const Job& job)
      : loader(&job), opened(open_device(options.device, options.threads)) {
    options.interrupted = [this] { return loader != nullptr ? loader->cancelled() : closes.load(); };
    model.emplace(*opened.device, folder, options, llm::Demand{.roomy_contexts = rows});
    loader = nullptr;
    service.emplace(*model, rows, adapters);
  }
  Served(const Served&) = delete;
  Served& operator=(const Served&) = delete;
  ~Served() { closes = true; }

  const Job* loader;
  std::atomic<bool> closes = false;  // cuts a long step short
  OpenedDevice opened;
  std::optional<llm::Model> model;
  std::optional<llm::Service> service;
};

// What Python holds of things that threads of ours share.

struct ServiceHandle {
  Served& served() const {
    require(shared != nullptr, "the service is closed");
    return *shared;
  }
  llm::Service& service() const { return *served().service; }

  std::shared_ptr<Served> shared;
};

/// It must go only to a service of the model that it was loaded for.
struct AdapterHandle {
  std::shared_ptr<const llm::Adapter> adapter;
};

std::unique_ptr<Job> serve(const path& folder, const LLMOptions& options, uint32_t rows,
                           const std::vector<AdapterHandle>& expected) {
  llm::Adapters adapters;
  for (const AdapterHandle& handle : expected) adapters.emplace(handle.adapter->id, handle.adapter);
  return Job::start([=](Job& job) {
    return ServiceHandle{std::make_shared<Served>(folder, options, rows, adapters, job)};
  });
}

llm::RequestId submit(const ServiceHandle& self, std::vector<int32_t> prompt, const GenerateOptions& options,
                      const Shaping& shaping, const AdapterHandle* adapter) {
  return self.service().submit(
      {std::move(prompt), options, adapter != nullptr ? adapter->adapter : nullptr, shaping});
}

void allow(const ServiceHandle& self, llm::RequestId id, const nb::bytes& mask) {
  const auto* const bytes = static_cast<const uint8_t*>(mask.data());
  self.service().allow(id, {bytes, bytes + mask.size()});
}

void bind_values(nb::module_& module) {
  nb::class_<Shaping>(module, "Shaping")
      .def(nb::init())
      .def_rw("presence_penalty", &Shaping::presence_penalty)
      .def_rw("frequency_penalty", &Shaping::frequency_penalty)
      .def_rw("repetition_penalty", &Shaping::repetition_penalty)
      .def_rw("bias", &Shaping::bias)
      .def_rw("guided", &Shaping::guided)
      .def_rw("logprobs", &Shaping::logprobs);
  nb::class_<llm::Logprob>(module, "Logprob")
      .def_ro("token", &llm::Logprob::token)
      .def_ro("value", &llm::Logprob::value);
  nb::class_<Event>(module, "Event")
      .def_ro("id", &Event::id)
      .def_ro("token", &Event::token)
      .def_ro("logprobs", &Event::logprobs)
      .def_ro("cached_tokens", &Event::cached_tokens)
      .def_ro("error", &Event::error)
      .def_prop_ro("is_last", &Event::is_last)
      .def_prop_ro("stopped", [](const Event& self) { return self.finish == FinishReason::kStop; });
  nb::class_<Status>(module, "Status")
      .def_prop_ro("running", [](const Status& self) { return self.load.running; })
      .def_prop_ro("waiting", [](const Status& self) { return self.load.waiting; })
      .def_prop_ro("pauses", [](const Status& self) { return self.load.pauses; })
      .def_ro("pages", &Status::pages)
      .def_ro("free_pages", &Status::free_pages)
      .def_ro("seconds_stuck", &Status::seconds_stuck)
      .def_ro("failure", &Status::failure);
  const nb::class_<AdapterHandle> opaque(module, "Adapter");
}

}  // namespace

void bind_service(nb::module_& module) {
  bind_values(module);
  using Self = const ServiceHandle&;
  nb::class_<ServiceHandle>(module, "Service")
      .def_prop_ro("info",
                   [](Self self) { return self.served().model->info(self.served().opened.passed_over); })
      .def_prop_ro("end_tokens",
                   [](Self self) { return self.served().model->generation_config().end_tokens; })
      .def("submit", &submit, nb::arg("prompt"), nb::arg("options"), nb::arg("shaping"),
           nb::arg("adapter").none())
      .def("cancel", [](Self self, llm::RequestId id) { self.service().cancel(id); })
      .def("allow", &allow)
      .def("fileno", [](Self self) { return self.service().descriptor(); })
      .def("take", [](Self self) { return self.service().take(); })
      .def("status", [](Self self) { return self.service().status(); })
      .def("close", [](ServiceHandle& self) { self.shared.reset(); });
  module.def("serve", &serve);
  module.def(
      "load_adapter",
      [](const path& folder, const path& model) {
        return AdapterHandle{llm::load_adapter(folder, llm::read_config(model))};
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace headrace::python
