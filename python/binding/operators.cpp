// Operators from outside. _operators.py is their public face.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "headrace/operator_library.h"
#include "job.h"

namespace headrace::python {

void bind_operators(nb::module_& module) {
  module.def("load_operators", &graph::load_operators, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "check_operator",
      [](const std::string& name, const std::vector<graph::Shape>& inputs,
         const std::map<std::string, double>& attributes, graph::DType dtype, const std::string& device,
         float least, float most, std::optional<float> tolerance, uint64_t seed) {
        graph::check_operator(name, {inputs, attributes, dtype, device, least, most, tolerance, seed});
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace headrace::python
