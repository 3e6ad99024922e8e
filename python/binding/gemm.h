// PyTorch's BLAS, for products with many rows.
#pragma once

#include "convert.h"
#include "headrace/internal/blas.h"

namespace headrace::binding {

// Calls the functions of `headrace.streaming.blas`. A matrix crosses as (memory, rows, columns, row stride).
class PythonGemm final : public internal::Blas {
 public:
  explicit PythonGemm(nb::handle functions) : functions_(functions) {}

  bool is_faster_in(DType dtype) override {
    if (!internal::torch_blas_is_faster_in(dtype)) return false;
    if (dtype != DType::kBF16) return true;
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(functions_.attr("has_onednn")());
  }

  void multiply_add(const ConstMatrix& x, const ConstMatrix& weight, Orientation orientation,
                    const Matrix& y) override {
    const nb::gil_scoped_acquire gil;
    functions_.attr("add_float32")(describe(x), describe(weight), describe(y), orientation == Orientation::kOutIn);
  }

  void multiply(const internal::ConstBfloat16Matrix& x, const internal::ConstBfloat16Matrix& weight,
                Orientation orientation, const std::uint16_t* bias, const internal::Bfloat16Matrix& y) override {
    const nb::gil_scoped_acquire gil;
    const nb::object addend = bias ? describe(internal::ConstBfloat16Matrix{bias, 1, y.columns, 0}) : nb::none();
    functions_.attr("write_bfloat16")(describe(x), describe(weight), describe(y), orientation == Orientation::kOutIn,
                                      addend);
  }

 private:
  template <typename Element>
  static nb::object describe(const BasicMatrix<Element>& matrix) {
    const std::size_t bytes = ((matrix.rows - 1) * matrix.row_stride + matrix.columns) * sizeof(Element);
    return nb::make_tuple(memory_view(matrix.data, bytes), matrix.rows, matrix.columns, matrix.row_stride);
  }

  nb::handle functions_;
};

}  // namespace headrace::binding
