#include "handle_kernels.h"

#include <algorithm>
#include <utility>

#include "convert.h"
#include "gemm.h"

namespace headrace::binding {
namespace {

bool is_vector(const View& view) { return view.sizes.size() == 1 && view.sizes[0] > 0 && view.strides[0] == 1; }

thread_local bool is_called_exactly = false;

// No product inside the call rounds its activations.
nb::object call_exactly(const nb::callable& function) {
  const bool before = std::exchange(is_called_exactly, true);
  PyObject* const result = PyObject_CallNoArgs(function.ptr());
  is_called_exactly = before;
  return owned(result);
}

}  // namespace

HandleKernels::HandleKernels(nb::handle torch, nb::type_object handle_type, nb::object blas)
    : tensors_(torch), handle_type_(std::move(handle_type)), blas_(std::move(blas)) {}

bool HandleKernels::is_handle(nb::handle object) const {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(handle_type_.ptr())) != 0;
}

std::optional<HostView> HandleKernels::view_of(nb::handle object) const {
  const std::optional<DType> dtype =
      is_handle(object) ? tensors_.dtype_of(object.attr(attributes_.dtype)) : std::nullopt;
  // The cell is asked first, because the view of one that is being traced may be symbolic.
  std::optional<HostView> found = dtype ? view_of(object, {}, *dtype) : std::nullopt;
  if (!found) return std::nullopt;
  found->view = {shape_of(object.attr(attributes_.sizes)), shape_of(object.attr(attributes_.strides)),
                 nb::cast<std::int64_t>(object.attr(attributes_.offset))};
  return found;
}

std::optional<HostView> HandleKernels::view_of(nb::handle holder, View view, DType dtype) const {
  const nb::object cell = nb::getattr(holder, attributes_.cell, nb::none());
  nb::object owner = cell.is_none() ? cell : cell.attr(on_host_);
  if (owner.is_none()) return std::nullopt;
  const auto* const native = nb::cast<const internal::Cell*>(owner);
  return HostView{std::move(owner), native, std::move(view), dtype};
}

nb::object HandleKernels::multiply(nb::handle x, nb::handle weight, nb::handle bias, bool transposed) const {
  std::optional<HostView> matrix = view_of(weight);
  if (!matrix) return nb::none();
  if (transposed) {
    std::ranges::reverse(matrix->view.sizes);
    std::ranges::reverse(matrix->view.strides);
  }
  return multiply(x, *matrix, bias, view_of(bias));
}

nb::object HandleKernels::multiply(nb::handle x, const HostView& matrix, nb::handle bias,
                                   const std::optional<HostView>& streamed_bias) const {
  const std::optional<PlainTensor> input = tensors_.plain(x);
  if (!input || input->dtype != matrix.dtype || input->shape.empty() || matrix.view.sizes.size() != 2)
    return nb::none();
  const std::int64_t inputs = matrix.view.sizes[0];
  const std::int64_t outputs = matrix.view.sizes[1];
  const std::optional<internal::Bias> addend = bias_of(bias, streamed_bias, matrix);
  if (input->shape.back() != inputs || outputs == 0 || !addend) return nb::none();
  if (!input->is_contiguous) return multiply(x.attr("contiguous")(), matrix, bias, streamed_bias);

  Shape shape(input->shape.begin(), input->shape.end());
  const std::int64_t rows = element_count(shape) / inputs;
  shape.back() = outputs;
  auto [y, sums] = tensors_.empty(shape, matrix.dtype);
  PythonGemm gemm(blas_);
  const Execution execution = for_product(gemm);
  bool is_taken = false;
  {
    const nb::gil_scoped_release released;
    is_taken = matrix.cell->multiply({input->data, matrix.dtype, rows, inputs}, matrix.view, *addend,
                                     {sums, matrix.dtype, rows, outputs}, execution);
  }
  return is_taken ? std::move(y) : nb::none();
}

nb::object HandleKernels::multiply_groups(nb::handle x, nb::handle stack, nb::handle ends) const {
  const std::optional<HostView> matrices = view_of(stack);
  const std::optional<PlainTensor> input = tensors_.plain(x);
  if (!matrices || !input || !tensors_.is_ordinary(ends) || nb::cast<int>(ends.attr("ndim")) != 1) return nb::none();
  const Shape& sizes = matrices->view.sizes;
  if (sizes.size() != 3 || sizes[2] == 0 || input->dtype != matrices->dtype) return nb::none();
  if (input->shape.size() != 2 || input->shape[1] != sizes[1]) return nb::none();
  if (nb::cast<bool>(ends.attr("is_floating_point")())) return nb::none();
  if (!input->is_contiguous) return multiply_groups(x.attr("contiguous")(), stack, ends);

  const Shape group_ends = shape_of(ends.attr("tolist")());
  const std::int64_t rows = input->shape[0];
  auto [y, sums] = tensors_.empty({rows, sizes[2]}, input->dtype);
  PythonGemm gemm(blas_);
  const Execution execution = for_product(gemm);
  bool is_taken = false;
  {
    const nb::gil_scoped_release released;
    is_taken = matrices->cell->multiply_groups({input->data, input->dtype, rows, sizes[1]}, matrices->view, group_ends,
                                               {sums, input->dtype, rows, sizes[2]}, execution);
  }
  return is_taken ? std::move(y) : nb::none();
}

Execution HandleKernels::for_product(Gemm& gemm) const {
  Execution execution = on(tensors_.threads(), &gemm);
  execution.may_round = !is_called_exactly && tensors_.is_inferring();
  return execution;
}

nb::object HandleKernels::copy(const HostView& vector) const {
  if (!is_vector(vector.view)) return nb::none();
  auto [values, data] = tensors_.empty(vector.view.sizes, vector.dtype);
  const Execution execution = on(tensors_.threads());
  {
    const nb::gil_scoped_release released;
    vector.cell->weight().read(vector.view.offset, vector.view.sizes[0], data, vector.dtype, execution);
  }
  return std::move(values);
}

std::optional<internal::Bias> HandleKernels::bias_of(nb::handle bias, const std::optional<HostView>& streamed,
                                                     const HostView& matrix) const {
  const std::int64_t outputs = matrix.view.sizes[1];
  if (streamed) {
    const bool fits =
        streamed->dtype == matrix.dtype && is_vector(streamed->view) && streamed->view.sizes[0] == outputs;
    return fits ? std::optional(internal::Bias{nullptr, streamed->cell, streamed->view.offset}) : std::nullopt;
  }
  if (bias.is_none()) return internal::Bias{};
  const std::optional<PlainTensor> row = tensors_.plain(bias);
  const bool fits =
      row && row->dtype == matrix.dtype && row->is_contiguous && row->shape.size() == 1 && row->shape[0] == outputs;
  return fits ? std::optional(internal::Bias{row->data}) : std::nullopt;
}

void bind_handle_kernels(nb::module_& module) {
  using namespace nb::literals;
  module.def("call_exactly", &call_exactly, "function"_a);
  nb::class_<HandleKernels>(module, "HandleKernels")
      .def(nb::init<nb::handle, nb::type_object, nb::object>(), "torch"_a, "handle_type"_a, "blas"_a)
      .def("multiply",
           nb::overload_cast<nb::handle, nb::handle, nb::handle, bool>(&HandleKernels::multiply, nb::const_),
           "x"_a.none(), "weight"_a.none(), "bias"_a.none(), "transposed"_a)
      .def("multiply_groups", &HandleKernels::multiply_groups, "x"_a, "stack"_a, "ends"_a);
}

}  // namespace headrace::binding
