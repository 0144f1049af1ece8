// Reading a trace file. Times are nanoseconds from the start of the step.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>

#include "job.h"
#include "trace/file.h"
#include "trace/picture.h"
#include "trace/summary.h"

namespace headrace::python {

void bind_trace(nb::module_& module) {
  using trace::Nanos, trace::Timeline;
  nb::class_<Timeline>(module, "Timeline")
      .def_prop_ro("length", &Timeline::length)
      .def("summary", [](const Timeline& self) { return trace::to_text(self); })
      .def("layers",
           [](const Timeline& self, uint32_t first, uint32_t end) {
             const trace::Interval window = self.layers(first, end);
             return std::pair(window.begin, window.end);
           })
      .def("draw",
           [](const Timeline& self, Nanos begin, Nanos end) { return trace::draw(self, {begin, end}); });
  module.def("read_trace", [](const nb::bytes& content, std::string_view source) {
    return trace::read_file({content.c_str(), content.size()}, source);
  });
}

}  // namespace headrace::python
