#include "fused.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/graph_task.h>

#include "cell.h"
#include "convert.h"

namespace headrace::libtorch::fused {
namespace {

bool is_plain(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype && tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_neg();
}

// Whether no gradient can depend on what is computed now.
bool is_inferring() { return !c10::GradMode::is_enabled() && torch::autograd::get_current_graph_task_id() == -1; }

// x @ weight + bias, for any number of leading dimensions.
at::Tensor product_of(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {}) {
  const Cell* const cell = cell_of(weight);
  const at::ScalarType dtype = weight.scalar_type();
  if (cell == nullptr || weight.dim() != 2 || (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf))
    return {};
  if (!is_plain(x, dtype) || x.dim() == 0 || x.size(-1) != weight.size(0) || x.numel() == 0) return {};
  const std::int64_t outputs = weight.size(1);
  if (bias.defined() && !(is_plain(bias, dtype) && bias.sizes().equals({outputs}))) return {};
  const Weight stored = cell->weight();
  const View view{weight.sizes().vec(), weight.strides().vec(), weight.storage_offset()};
  if (!stored.can_multiply(view)) return {};

  const at::Tensor inputs = values_of(x).contiguous();
  const at::Tensor addend = bias.defined() ? values_of(bias).contiguous() : bias;
  Shape shape = x.sizes().vec();
  shape.back() = outputs;
  at::Tensor y = at::empty(shape, dtype);
  const DType type = engine_dtype(dtype);
  const std::int64_t count = x.numel() / x.size(-1);
  Execution how = execution();
  how.may_round = is_inferring();
  stored.multiply({inputs.const_data_ptr(), type, count, x.size(-1)}, view,
                  {addend.defined() ? addend.const_data_ptr() : nullptr, type, 1, outputs},
                  {y.data_ptr(), type, count, outputs}, how);
  return y;
}

}  // namespace

at::Tensor mm(const at::Tensor& a, const at::Tensor& b) {
  if (a.dim() != 2 || b.dim() != 2) return {};
  if (cell_of(b) != nullptr) return product_of(a, b);
  const at::Tensor product = product_of(b.t(), a.t());
  return product.defined() ? product.t().contiguous() : product;
}

at::Tensor addmm(const at::Tensor& bias, const at::Tensor& a, const at::Tensor& b, const at::Scalar& beta,
                 const at::Scalar& alpha) {
  if (a.dim() == 2 && beta.equal(1) && alpha.equal(1)) {
    if (at::Tensor sum = product_of(a, b, bias); sum.defined()) return sum;
  }
  at::Tensor product = bias.scalar_type() == a.scalar_type() ? fused::mm(a, b) : at::Tensor();
  if (!product.defined()) return product;
  product.mul_(alpha);
  return beta.equal(0) ? product : product.add_(values_of(bias).expand_as(product), beta);
}

at::Tensor mv(const at::Tensor& matrix, const at::Tensor& vector) {
  return matrix.dim() == 2 && vector.dim() == 1 ? product_of(vector, matrix.t()) : at::Tensor();
}

at::Tensor bmm(const at::Tensor& a, const at::Tensor& b) {
  if (a.dim() != 3 || b.dim() != 3 || a.size(0) != b.size(0) || a.size(0) == 0) return {};
  // `linear` expands its weight when the input is not contiguous.
  if (b.stride(0) == 0) return product_of(a, b[0]);
  const at::Tensor stack = Snapshot().of(b);
  std::vector<at::Tensor> products;
  for (std::int64_t i = 0; i < a.size(0); ++i) {
    if (!products.emplace_back(product_of(a[i], stack[i])).defined()) return {};
  }
  return at::stack(products);
}

at::Tensor rows(const at::Tensor& table, const at::Tensor& indices) {
  const Cell* const cell = cell_of(table);
  if (cell == nullptr || table.dim() == 0 || !is_whole(table)) return {};
  if (!is_plain(indices, at::kLong) && !is_plain(indices, at::kInt)) return {};
  const at::Tensor numbers = values_of(indices).to(at::kLong).contiguous();
  Shape shape = indices.sizes().vec();
  shape.insert(shape.end(), table.sizes().begin() + 1, table.sizes().end());
  at::Tensor found = at::empty(shape, table.scalar_type());
  if (found.numel() == 0) return found;
  cell->weight().gather({numbers.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(numbers.numel())},
                        found.data_ptr(), engine_dtype(table.scalar_type()), execution());
  return found;
}

}  // namespace headrace::libtorch::fused
