// PyTorch's tensors as Python objects: seeing their memory, and making new ones, with no Python code in between.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "binding.h"
#include "headrace/dtype.h"

namespace headrace::binding {

// A name for looking attributes up quickly.
nb::object interned(const char* name);
// The result of a function of Python's C API. Throws if that failed.
nb::object owned(PyObject* result);
// The entries of a tuple or a list of integers.
Shape shape_of(nb::handle sequence);

// It is good for as long as its tensor lives and is not resized.
struct PlainTensor {
  void* data = nullptr;
  DType dtype = DType::kF32;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
  bool is_contiguous = false;
};

// It knows only the dtypes of activations. All methods need the GIL.
class Tensors {
 public:
  explicit Tensors(nb::handle torch);

  // Whether it is a torch.Tensor or a Parameter, and of no other subclass.
  bool is_ordinary(nb::handle object) const;
  // Nothing unless it is an ordinary tensor that is not empty, and whose values lie in the host's memory as they are.
  std::optional<PlainTensor> plain(nb::handle object) const;
  std::optional<DType> dtype_of(nb::handle torch_dtype) const;
  // A new contiguous tensor on the host, and its memory.
  std::pair<nb::object, void*> empty(const Shape& shape, DType dtype) const;
  int threads() const { return nb::cast<int>(thread_count_()); }
  // Whether no gradient can depend on what is computed now. The forward pass of an autograd Function, such as a
  // compiled graph or a checkpointed block, also runs without a graph, but with forward-mode gradients off too.
  bool is_inferring() const;

 private:
  struct Type {
    nb::object theirs;
    nb::dlpack::dtype exchanged;
    DType ours;
  };

  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object is_neg_;
  nb::object empty_strided_;
  nb::object thread_count_;
  nb::object is_grad_enabled_;
  nb::object is_inference_mode_;
  nb::object is_forward_grad_enabled_;
  nb::object backward_pass_;
  nb::object forward_ad_;
  nb::object level_ = interned("_current_level");
  std::vector<Type> types_;
  int (*describe_)(void* object, nb::dlpack::dltensor* description) = nullptr;
};

nb::object tuple_of(const Shape& values);

}  // namespace headrace::binding
