// Calls whose weights an accelerator holds whole. They run on tensors that view the device's block, so they cost the
// host little more than plain PyTorch's do.
#pragma once

#include "call.h"
#include "handle_kernels.h"

namespace headrace::binding {

class DeviceCalls {
 public:
  explicit DeviceCalls(HandleKernels kernels) : kernels_(std::move(kernels)) {}

  // The result, or None unless one device can hold each handle's weight whole and the other arguments are ordinary.
  // The function must neither write to its arguments nor return views of them. It needs the GIL.
  nb::object run(const Call& call) const;

 private:
  HandleKernels kernels_;
  HandleAttributes attributes_;
  nb::object numel_ = interned("numel");
  // The attributes of a cell, and of its pipeline.
  nb::object on_device_ = interned("on_device");
  nb::object native_ = interned("native");
  nb::object store_ = interned("store");
  nb::object memory_ = interned("_memory");
  nb::object view_ = interned("view");
};

}  // namespace headrace::binding
