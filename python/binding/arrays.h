// From DLPack to the views that a program takes.
#pragma once

#include <nanobind/ndarray.h>

#include <map>
#include <string>

#include "headrace/graph.h"
#include "job.h"

namespace headrace::python {

/// The views are good for as long as their owners last.
struct Imported {
  graph::Arrays views;
  std::map<std::string, nb::ndarray<nb::ro>> owners;
};

/// `arrays` has DLPack capsules, or objects that give them. Throws InputError for one that is no matrix of
/// its operand's type and shape.
Imported import_arrays(const graph::Program& program, const nb::dict& arrays);

}  // namespace headrace::python
