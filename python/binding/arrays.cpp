#include "arrays.h"

#include <fmt/ranges.h>
#include <nanobind/stl/string.h>

#include <span>

#include "api/builder.h"
#include "isa/require.h"

namespace headrace::python {
namespace {

using Tensor = nb::ndarray<nb::ro>;
using Code = nb::dlpack::dtype_code;

std::string type_name(nb::dlpack::dtype dtype) {
  switch (static_cast<Code>(dtype.code)) {
    case Code::Int: return fmt::format("i{}", dtype.bits);
    case Code::UInt: return fmt::format("u{}", dtype.bits);
    case Code::Float: return fmt::format("f{}", dtype.bits);
    case Code::Bfloat: return fmt::format("bf{}", dtype.bits);
    case Code::Bool: return "bool";
    default: return fmt::format("of DLPack type {}", dtype.code);
  }
}

std::optional<int> card_of(const std::string& name, const Tensor& tensor) {
  const int type = tensor.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return std::nullopt;
  require(type == nb::device::cuda::value || type == nb::device::cuda_managed::value,
          "`{}` is on a device of DLPack type {}; expected the CPU or a CUDA card", name, type);
  return tensor.device_id();
}

/// The last axis has the columns, and the others together have the rows. A single column needs no axis.
size_t pitch_of(const std::string& name, const Tensor& tensor, const graph::Shape& shape) {
  const std::span<const int64_t> sizes(tensor.shape_ptr(), tensor.ndim());
  const std::span<const int64_t> strides(tensor.stride_ptr(), tensor.ndim());
  const bool has_cols = !sizes.empty() && sizes.back() == shape.cols;
  const bool fits = (has_cols || (shape.cols == 1 && sizes.size() <= 1)) &&
                    (sizes.empty() ? 1 : tensor.size()) == size_t{shape.rows} * shape.cols;
  if (!fits || tensor.dtype().lanes != 1 || type_name(tensor.dtype()) != name_of(graph::inner(shape.dtype)))
    refuse("`{}` is {} {}; expected {}", name, type_name(tensor.dtype()), sizes, graph::text_of(shape));

  bool is_matrix = shape.cols == 1 || strides.back() == 1;
  int64_t pitch = shape.cols, rows = 1;
  for (size_t axis = sizes.size() - (has_cols ? 1 : 0); axis-- > 0; rows *= sizes[axis]) {
    if (sizes[axis] == 1) continue;
    if (rows == 1) pitch = strides[axis];
    is_matrix &= pitch >= shape.cols && strides[axis] == rows * pitch;
  }
  require(is_matrix, "`{}` has the strides {}; expected rows that are contiguous, apart and evenly spaced",
          name, strides);
  return pitch * tensor.itemsize();
}

const graph::Shape* shape_of(const graph::Program& program, const std::string& name) {
  for (const graph::Shapes* shapes : {&program.inputs(), &program.outputs()}) {
    if (const auto found = shapes->find(name); found != shapes->end()) return &found->second;
  }
  return nullptr;
}

}  // namespace

Imported import_arrays(const graph::Program& program, const nb::dict& arrays) {
  Imported imported;
  for (const auto [key, object] : arrays) {
    const auto name = nb::cast<std::string>(nb::str(key));
    graph::Array& view = imported.views[name];
    const graph::Shape* shape = shape_of(program, name);
    if (shape == nullptr) continue;  // the program refuses it, and lists the names that it has

    Tensor& tensor = imported.owners[name];
    if (nb::ndarray<> writable; !object.is_none() && nb::try_cast(object, writable, false)) {
      view.data = writable.data();
      tensor = Tensor(writable);
    } else if (!object.is_none() && nb::try_cast(object, tensor, false)) {
      view.data = tensor.data();
    } else {
      refuse("`{}`, of type {}, cannot be shared through DLPack; expected an array of {}", name,
             nb::inst_name(object).c_str(), graph::text_of(*shape));
    }
    view.shape = *shape;
    view.pitch = pitch_of(name, tensor, *shape);
    view.cuda = card_of(name, tensor);
  }
  return imported;
}

}  // namespace headrace::python
