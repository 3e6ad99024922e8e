// Operations that run on a weight's stored bytes. Each returns an undefined tensor for arguments that it does not take.
#pragma once

#include <ATen/core/Tensor.h>

namespace headrace::libtorch::fused {

at::Tensor mm(const at::Tensor& a, const at::Tensor& b);
at::Tensor addmm(const at::Tensor& bias, const at::Tensor& a, const at::Tensor& b, const at::Scalar& beta,
                 const at::Scalar& alpha);
at::Tensor mv(const at::Tensor& matrix, const at::Tensor& vector);
at::Tensor bmm(const at::Tensor& a, const at::Tensor& b);
// Entries of the table's first dimension.
at::Tensor rows(const at::Tensor& table, const at::Tensor& indices);

}  // namespace headrace::libtorch::fused
