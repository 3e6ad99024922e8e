// Work that needs its weights whole: it runs on leases, and what it writes goes back to the store.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

namespace headrace::libtorch {

struct Borrowed {
  at::Tensor handle;
  bool is_written = false;
};

// Calls `use` with an ordinary tensor for each handle. Each store grants its share of the leases at once.
void with_values(std::span<const Borrowed> handles, const std::function<void(const std::vector<at::Tensor>&)>& use);

}  // namespace headrace::libtorch
