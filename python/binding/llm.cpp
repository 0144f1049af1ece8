// Language models: loading, generating, compiling and timing.
#include "headrace/llm.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "compiler/cache.h"
#include "isa/text.h"
#include "job.h"
#include "llm/architecture.h"
#include "llm/chunks.h"
#include "llm/inspect.h"
#include "llm/target.h"
#include "runtime/cpu_count.h"

namespace headrace::python {
namespace {

using std::filesystem::path;

/// An LLM that jobs take in turns.
class Model {
 public:
  Model(const path& folder, LLMOptions options, Job& loader) : job_(&loader), llm_(folder, hooked(options)) {}

  const LLMInfo& info() const { return llm_.info(); }

  Generation generate(const std::vector<int32_t>& prompt, const GenerateOptions& options, Job& job) {
    const auto turn = take_turn(job);
    return llm_.stream(prompt, options, [&](int32_t token) {
      job.push(token);
      return true;
    });
  }

  std::vector<Generation> generate_all(const std::vector<std::vector<int32_t>>& prompts,
                                       const GenerateOptions& options, Job& job) {
    const auto turn = take_turn(job);
    return llm_.generate_all(prompts, options);
  }

 private:
  std::unique_lock<std::timed_mutex> take_turn(Job& job) {
    std::unique_lock turn(turn_, std::defer_lock);
    while (!turn.try_lock_for(std::chrono::milliseconds(50))) {
      if (job.cancelled()) throw Interrupted("");
    }
    job_ = &job;
    return turn;
  }

  const LLMOptions& hooked(LLMOptions& options) {
    options.interrupted = [this] { return job_->cancelled(); };
    return options;
  }

  std::timed_mutex turn_;
  Job* job_;  // whose turn it is
  LLM llm_;
};

/// What Python holds of a model. Jobs share the model itself, which is no Python object.
struct ModelHandle {
  std::shared_ptr<Model> model;
};

std::unique_ptr<Job> load(const path& folder, const LLMOptions& options) {
  return Job::start([=](Job& job) { return ModelHandle{std::make_shared<Model>(folder, options, job)}; });
}

std::unique_ptr<Job> generate(const ModelHandle& handle, const std::vector<int32_t>& prompt,
                              const GenerateOptions& options) {
  return Job::start([=](Job& job) { return handle.model->generate(prompt, options, job); });
}

std::unique_ptr<Job> generate_all(const ModelHandle& handle, const std::vector<std::vector<int32_t>>& prompts,
                                  const GenerateOptions& options) {
  return Job::start([=](Job& job) { return handle.model->generate_all(prompts, options, job); });
}

std::unique_ptr<Job> bench_decode(const path& folder, const LLMOptions& options, uint32_t batch,
                                  std::vector<uint32_t> contexts) {
  llm::require_batch(batch);
  contexts.resize(batch, contexts.at(0));
  return Job::start([=](Job& job) {
    LLMOptions hooked = options;
    hooked.interrupted = [&] { return job.cancelled(); };
    return llm::bench_decode(folder, hooked, contexts);
  });
}

std::unique_ptr<Job> bench_prefill(const path& folder, const LLMOptions& options, uint32_t tokens) {
  return Job::start([=](Job& job) {
    LLMOptions hooked = options;
    hooked.interrupted = [&] { return job.cancelled(); };
    return llm::bench_prefill(folder, hooked, tokens);
  });
}

/// Gives the program, the dump and the explanation. `cores` is 0 for a whole card, or for this machine's
/// CPUs. `tokens` is 0 for a decode step. `dump_after` may be empty. If it is absent, so are the last two,
/// and the program may come from the cache.
std::tuple<std::string, std::string, std::string> compile_step(
    const path& folder, const std::string& target, const std::optional<path>& description, uint32_t cores,
    uint32_t batch, uint32_t tokens, const std::optional<path>& schedule, bool check,
    const std::optional<std::string>& dump_after) {
  Machine machine = target == "cpu" ? Machine::cpu(usable_cpus()) : Machine::hopper();
  if (cores != 0) machine.cores = cores;
  CompileOptions options{.costs = target == "h100" ? Costs::h100() : Costs::h200(), .check = check};
  if (target == "cpu") options.costs = Costs::cpu();
  if (description) options.costs = llm::read_costs(*description);

  const llm::Config config = llm::read_config(folder);
  const Graph graph = tokens != 0 ? llm::prefill_graph(config, tokens) : llm::decode_graph(config, batch);
  CompileReport report{.dump_after = dump_after.value_or("")};
  const Program program =
      dump_after || schedule
          ? (schedule ? llm::read_schedule(*schedule) : Schedule()).compile(graph, machine, options, &report)
          : ProgramCache::of_user().compile(graph, machine, options);
  return {to_text(program), report.dump, report.explanation};
}

void bind_options(nb::module_& module) {
  nb::class_<LLMOptions>(module, "LLMOptions")
      .def(nb::init())
      .def_rw("device", &LLMOptions::device)
      .def_rw("threads", &LLMOptions::threads)
      .def_rw("max_context", &LLMOptions::max_context)
      .def_rw("kv_memory", &LLMOptions::kv_memory)
      .def_rw("random_weights", &LLMOptions::random_weights)
      .def_rw("trace", &LLMOptions::trace)
      .def_rw("lora", &LLMOptions::lora);
  nb::class_<GenerateOptions>(module, "GenerateOptions")
      .def(nb::init())
      .def_rw("max_tokens", &GenerateOptions::max_tokens)
      .def_rw("temperature", &GenerateOptions::temperature)
      .def_rw("top_k", &GenerateOptions::top_k)
      .def_rw("top_p", &GenerateOptions::top_p)
      .def_rw("seed", &GenerateOptions::seed)
      .def_rw("stop_tokens", &GenerateOptions::stop_tokens)
      .def_rw("ignore_eos", &GenerateOptions::ignore_eos)
      .def_rw("logits", &GenerateOptions::logits);
}

void bind_results(nb::module_& module) {
  nb::class_<LLMInfo>(module, "LLMInfo")
      .def_ro("device", &LLMInfo::device)
      .def_ro("device_name", &LLMInfo::device_name)
      .def_ro("passed_over", &LLMInfo::passed_over)
      .def_ro("vocab_size", &LLMInfo::vocab_size)
      .def_ro("max_context", &LLMInfo::max_context)
      .def_ro("notices", &LLMInfo::notices);
  nb::class_<Generation>(module, "Generation")
      .def_prop_ro("stopped",
                   [](const Generation& self) { return self.finish_reason == FinishReason::kStop; })
      .def_ro("tokens", &Generation::tokens)
      .def_ro("cached_tokens", &Generation::cached_tokens)
      .def_ro("trace", &Generation::trace)
      .def_prop_ro("logits", [](Generation& self) {
        return nb::ndarray<nb::numpy, float>(self.logits.data(), {self.logits.size()});
      });
  nb::class_<llm::ModelBench>(module, "ModelBench")
      .def_ro("allocated_bytes", &llm::ModelBench::allocated_bytes)
      .def_ro("weight_bytes", &llm::ModelBench::weight_bytes)
      .def_ro("kv_bytes", &llm::ModelBench::kv_bytes)
      .def_ro("trace", &llm::ModelBench::trace)
      .def_ro("info", &llm::ModelBench::info);
  nb::class_<llm::DecodeBench, llm::ModelBench>(module, "DecodeBench")
      .def_ro("ms_per_step", &llm::DecodeBench::ms_per_step)
      .def_ro("predicted_ms_per_step", &llm::DecodeBench::predicted_ms_per_step)
      .def_ro("bytes_per_step", &llm::DecodeBench::bytes_per_step)
      .def_ro("read_ceiling_gb_s", &llm::DecodeBench::read_ceiling_gb_s);
  nb::class_<llm::PrefillBench, llm::ModelBench>(module, "PrefillBench")
      .def_ro("ms", &llm::PrefillBench::ms)
      .def_ro("chunks", &llm::PrefillBench::chunks);
}

}  // namespace

void bind_llm(nb::module_& module) {
  bind_options(module);
  bind_results(module);
  nb::class_<ModelHandle>(module, "Model")
      .def_prop_ro("info", [](const ModelHandle& self) { return self.model->info(); })
      .def("generate", &generate)
      .def("generate_all", &generate_all);
  module.attr("max_batch") = llm::kMaxBatch;
  module.attr("chunk_rows") = std::vector<uint32_t>(llm::kChunkRows.begin(), llm::kChunkRows.end());
  module.attr("passes") = std::vector<std::string>(kPasses.begin(), kPasses.end());
  module.def("check_config", [](const path& folder) { llm::read_config(folder); });
  module.def("load", &load);
  module.def("bench_decode", &bench_decode);
  module.def("bench_prefill", &bench_prefill);
  module.def("compile_step", &compile_step, nb::arg("folder"), nb::arg("target"),
             nb::arg("description").none(), nb::arg("cores"), nb::arg("batch"), nb::arg("tokens"),
             nb::arg("schedule").none(), nb::arg("check"), nb::arg("dump_after").none(),
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace headrace::python
