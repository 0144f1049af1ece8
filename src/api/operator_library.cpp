#include "headrace/operator_library.h"

#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <set>

#include "api/builder.h"
#include "compiler/fingerprint.h"
#include "isa/require.h"
#include "ops/apply/instance.h"
#include "runtime/conformance.h"
#include "runtime/open.h"

namespace headrace::graph {

void load_operators(const std::string& path) {
  static std::mutex mutex;
  static std::set<void*> loaded;
  const std::scoped_lock lock(mutex);

  // A bare name would be looked for among the system's libraries.
  const auto close = [](void* handle) { dlclose(handle); };
  std::unique_ptr<void, decltype(close)> module(
      dlopen((std::filesystem::path(".") / path).c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!module)
    refuse("cannot load the operators in `{}`: {}", path, dlerror());  // NOLINT(concurrency-mt-unsafe)
  if (loaded.contains(module.get())) return;

  const auto fingerprint = reinterpret_cast<const char* (*)()>(dlsym(module.get(), "headrace_fingerprint"));
  const auto describe =
      reinterpret_cast<void (*)(OperatorLibrary*)>(dlsym(module.get(), "headrace_describe"));
  require(fingerprint != nullptr, "`{}` has no operators; expected a module from headrace_add_operators()",
          path);
  require(std::string_view(fingerprint()) == kSourceFingerprint && describe != nullptr,
          "`{}` was built against another version of Headrace; build it again", path);
  OperatorLibrary library;
  describe(&library);
  try {
    register_operators(ops::completed(std::move(library)));
  } catch (const InputError& error) {
    refuse("cannot load the operators in `{}`: {}", path, error.what());
  }
  loaded.insert(module.release());
}

void check_operator(std::string_view name, const Trial& trial) {
  OperatorTrial own{.name = std::string(registered_name(name)),
                    .attributes = {trial.attributes.begin(), trial.attributes.end()},
                    .result = inner(trial.dtype),
                    .least = trial.least,
                    .most = trial.most,
                    .tolerance = trial.tolerance,
                    .seed = trial.seed};
  for (const auto& [dtype, rows, cols] : trial.inputs) {
    require(rows != 0 && cols != 0, "{}: an input is [{}, {}]; expected some rows and columns", name, rows,
            cols);
    own.inputs.push_back({inner(dtype), rows, cols});
  }
  if (const auto fault = find_nonconformance(*open_device(trial.device, 1).device, own))
    throw DeviceError(*fault);
}

}  // namespace headrace::graph
