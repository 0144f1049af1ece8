// Language models: compiling and timing their steps.
#include "headrace/llm.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/names.h"
#include "compiler/cache.h"
#include "engine/buckets.h"
#include "engine/draft_probe.h"
#include "engine/drafter.h"
#include "engine/inspect.h"
#include "engine/shards.h"
#include "engine/target.h"
#include "isa/text.h"
#include "job.h"
#include "models/capacity.h"
#include "models/drafters/draft_model.h"
#include "models/encodings.h"
#include "models/step.h"
#include "runtime/cpu_count.h"

namespace headrace::python {
namespace {

using std::filesystem::path;

/// Starts `work(options)`, with options whose `interrupted` is true once the job is cancelled. The work may
/// also take the job.
template <class Work>
std::unique_ptr<Job> start_with(const LLMOptions& options, const Work& work) {
  return Job::start([=](Job& job) {
    LLMOptions hooked = options;
    hooked.interrupted = [&] { return job.cancelled(); };
    if constexpr (std::is_invocable_v<Work, const LLMOptions&>) {
      return work(hooked);
    } else {
      return work(hooked, job);
    }
  });
}

std::function<void()> pause_if(bool pauses, Job& job) {
  if (!pauses) return {};
  return [&job] { job.pause(); };
}

std::unique_ptr<Job> bench_decode(const path& folder, const LLMOptions& options, uint32_t batch,
                                  std::vector<uint32_t> contexts, bool pauses) {
  llm::require_batch(batch);
  contexts.resize(batch, contexts.at(0));
  return start_with(options, [=](const LLMOptions& own, Job& job) {
    return llm::bench_decode(folder, own, contexts, pause_if(pauses, job));
  });
}

std::unique_ptr<Job> bench_prefill(const path& folder, const LLMOptions& options, uint32_t tokens,
                                   bool pauses) {
  return start_with(options, [=](const LLMOptions& own, Job& job) {
    return llm::bench_prefill(folder, own, tokens, pause_if(pauses, job));
  });
}

/// Returns the program, the dump and the explanation. `cores` are those of each rank: 0 for a whole card, or
/// for this machine's CPUs. `tokens` is 0 for a decode step. `dump_after` may be empty. If it is absent, so
/// are the last two, and the program may come from the cache.
std::tuple<std::string, std::string, std::string> compile_step(
    const path& folder, const std::string& weights, const std::string& kv_cache, const std::string& target,
    const std::optional<path>& description, uint32_t cores, uint32_t ranks, uint32_t batch, uint32_t tokens,
    const path& draft, uint32_t drafts, const std::optional<path>& schedule, bool check,
    const std::optional<std::string>& dump_after) {
  Machine machine = target == "cpu" ? Machine::cpu(usable_cpus()) : Machine::hopper();
  if (cores != 0) machine.cores = cores;
  machine = machine.times(ranks);
  CompileOptions options{.costs = target == "h100" ? Costs::h100() : Costs::h200(), .check = check};
  if (target == "cpu") options.costs = Costs::cpu();
  if (description) options.costs = llm::read_costs(*description);

  llm::Config config = llm::with_kv_cache(llm::read_config(folder), kv_cache);
  const auto drafter =
      llm::chosen_drafter(folder, config, {.random_weights = true, .draft = draft, .draft_tokens = drafts});
  config = llm::with_encodings(config, weights, target != "cpu", drafter);
  const llm::Shards shards(config, ranks);
  const auto fit = [&](const std::vector<llm::Weight>& all, llm::Config& owner) {
    for (const llm::Weight& weight : all) owner.storage[weight.name] = shards.fitted(weight, weight.storage);
  };
  fit(llm::weights_of(config), config);
  if (drafter) fit(drafter->weights(), drafter->config);
  const Graph graph = llm::example_graph(config, batch, tokens, drafts);
  CompileReport report{.dump_after = dump_after.value_or("")};
  const Program program =
      dump_after || schedule
          ? (schedule ? llm::read_schedule(*schedule) : Schedule()).compile(graph, machine, options, &report)
          : ProgramCache::of_user().compile(graph, machine, options);
  return {to_text(program), report.dump, report.explanation};
}

std::unique_ptr<Job> start_compile_step(const path& folder, const std::string& weights,
                                        const std::string& kv_cache, const std::string& target,
                                        const std::optional<path>& description, uint32_t cores,
                                        uint32_t ranks, uint32_t batch, uint32_t tokens, const path& draft,
                                        uint32_t drafts, const std::optional<path>& schedule, bool check,
                                        const std::optional<std::string>& dump_after) {
  return Job::start([=](Job& /*job*/) {
    return compile_step(folder, weights, kv_cache, target, description, cores, ranks, batch, tokens, draft,
                        drafts, schedule, check, dump_after);
  });
}

void bind_results(nb::module_& module) {
  nb::class_<LLMInfo>(module, "LLMInfo")
      .def_ro("device", &LLMInfo::device)
      .def_ro("device_name", &LLMInfo::device_name)
      .def_ro("passed_over", &LLMInfo::passed_over)
      .def_ro("vocab_size", &LLMInfo::vocab_size)
      .def_ro("max_context", &LLMInfo::max_context)
      .def_ro("notices", &LLMInfo::notices);
  nb::class_<llm::Drafted>(module, "Drafted")
      .def_ro("tokens", &llm::Drafted::tokens)
      .def_ro("drafts", &llm::Drafted::drafts)
      .def_ro("logits", &llm::Drafted::logits)
      .def_ro("cached_tokens", &llm::Drafted::cached_tokens);
  nb::class_<llm::ModelBench>(module, "ModelBench")
      .def_ro("allocated_bytes", &llm::ModelBench::allocated_bytes)
      .def_ro("weight_bytes", &llm::ModelBench::weight_bytes)
      .def_ro("kv_bytes", &llm::ModelBench::kv_bytes)
      .def_ro("encodings", &llm::ModelBench::encodings)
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
  bind_results(module);
  module.attr("max_batch") = llm::kMaxBatch;
  module.attr("max_ranks") = kMaxRanks;
  module.attr("max_drafts") = llm::kMostDrafts;
  module.attr("chunk_rows") = std::vector<uint32_t>(llm::kMixedRows.begin(), llm::kMixedRows.end());
  module.attr("passes") = std::vector<std::string>(kPasses.begin(), kPasses.end());
  module.def("check_config", [](const path& folder) { llm::read_config(folder); });
  module.def("is_skipped_tensor", [](const std::string& name, bool of_mtp) {
    return llm::is_skipped(name, of_mtp ? llm::Part::kMtp : llm::Part::kModel);
  });
  module.def("has_mtp", [](const path& folder) { return llm::read_config(folder).has_mtp; });
  module.def("check_drafter", [](const path& target, const path& folder) {
    llm::chosen_drafter(target, llm::read_config(target), {.draft = absolute(folder)});
  });
  module.def("probe_drafter", &llm::probe_drafter, nb::call_guard<nb::gil_scoped_release>());
  module.def("bench_decode", &bench_decode);
  module.def("bench_prefill", &bench_prefill);
  module.def("compile_step", &start_compile_step, nb::arg("folder"), nb::arg("weights"), nb::arg("kv_cache"),
             nb::arg("target"), nb::arg("description").none(), nb::arg("cores"), nb::arg("ranks"),
             nb::arg("batch"), nb::arg("tokens"), nb::arg("draft"), nb::arg("drafts"),
             nb::arg("schedule").none(), nb::arg("check"), nb::arg("dump_after").none());
}

}  // namespace headrace::python
