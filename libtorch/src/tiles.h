// Operators that can work in parts, so that their weights may exceed the budget.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace headrace::libtorch {

// Runs an element-wise operator or a simple reduction a tile at a time, and an element-wise edit a panel at a time.
// The result is undefined for any other operator, and for weights that are small enough to be taken whole.
at::Tensor in_parts(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// How many values of each handle among these tensors a tile may span. It is 0 if they are better taken whole.
std::int64_t tile_values(c10::ArrayRef<at::Tensor> tensors);
inline bool is_large(c10::ArrayRef<at::Tensor> tensors) { return tile_values(tensors) > 0; }

}  // namespace headrace::libtorch
