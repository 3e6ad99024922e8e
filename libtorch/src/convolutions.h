// Convolutions with a large weight, a block of its channels at a time.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

namespace headrace::libtorch {

// The results of a convolution or of its backward pass. There are none for any other operator, and for a weight that is
// small enough to be taken whole.
std::vector<at::Tensor> convolve_in_blocks(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace headrace::libtorch
