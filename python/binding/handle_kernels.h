// A product with a cell, and a copy of its values, each in a single call. They take PyTorch's Python objects as they
// are, because converting the arguments in Python would cost several times as much as a small product does.
#pragma once

#include <optional>

#include "headrace/internal/cell.h"
#include "tensors.h"

namespace headrace::binding {

// A view of a cell whose weight the engine computes on, on the host.
struct HostView {
  nb::object owner;  // It keeps the cell alive if another thread assigns to a handle's `.data`.
  const internal::Cell* cell = nullptr;
  View view;
  DType dtype = DType::kF32;
};

// The names of a handle's attributes.
struct HandleAttributes {
  nb::object cell = interned("_cell");
  nb::object sizes = interned("_sizes");
  nb::object strides = interned("_strides");
  nb::object offset = interned("_offset");
  nb::object dtype = interned("_dtype");
};

// A method that makes a tensor returns None for arguments that it does not take, and the caller then takes the general
// route. Nothing here records a gradient. All methods need the GIL, and release it while the engine works.
class HandleKernels {
 public:
  HandleKernels(nb::handle torch, nb::type_object handle_type, nb::object blas);

  const Tensors& tensors() const { return tensors_; }
  bool is_handle(nb::handle object) const;
  // Nothing unless it is a handle with such a view, in a dtype of activations.
  std::optional<HostView> view_of(nb::handle object) const;
  // The same for the cell that a handle or a handle's id belongs to.
  std::optional<HostView> view_of(nb::handle holder, View view, DType dtype) const;

  // x @ weight + bias, or with the weight's transpose. `weight` is a handle, and `bias` may be one.
  nb::object multiply(nb::handle x, nb::handle weight, nb::handle bias, bool transposed) const;
  // The bias is `streamed_bias` if there is one, and otherwise `bias`, which is a tensor or None.
  nb::object multiply(nb::handle x, const HostView& matrix, nb::handle bias,
                      const std::optional<HostView>& streamed_bias) const;
  // As torch._grouped_mm, for a matrix and a handle of [groups, inputs, outputs].
  nb::object multiply_groups(nb::handle x, nb::handle stack, nb::handle ends) const;
  // An ordinary tensor with the values of a contiguous vector.
  nb::object copy(const HostView& vector) const;

 private:
  Execution for_product(Gemm& gemm) const;
  std::optional<internal::Bias> bias_of(nb::handle bias, const std::optional<HostView>& streamed,
                                        const HostView& matrix) const;

  Tensors tensors_;
  nb::object handle_type_;
  nb::object blas_;
  HandleAttributes attributes_;
  nb::object on_host_ = interned("on_host");  // An attribute of a cell.
};

}  // namespace headrace::binding
