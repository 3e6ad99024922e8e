#include "tensors.h"

#include <algorithm>
#include <string>

#include "headrace/error.h"
#include "headrace/internal/arrangement.h"

namespace headrace::binding {
namespace {

// The start of the table of C functions that DLPack 1 has a tensor class offer as `__dlpack_c_exchange_api__`.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeTable* older;
  void (*allocate)();
  void (*export_owned)();
  void (*import_owned)();
  int (*describe)(void* object, nb::dlpack::dltensor* description);
};

const ExchangeTable& exchange_table(nb::handle torch) {
  const nb::object capsule = nb::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
  const auto* table = nb::isinstance<nb::capsule>(capsule)
                          ? static_cast<const ExchangeTable*>(nb::borrow<nb::capsule>(capsule).data())
                          : nullptr;
  while (table != nullptr && table->major_version != 1) table = table->older;
  if (table != nullptr && table->describe != nullptr) return *table;
  throw HeadraceError("PyTorch " + std::string(nb::str(torch.attr("__version__")).c_str()) +
                      " has no C interface for DLPack 1. Install a release that this headrace supports.");
}

nb::dlpack::dtype exchanged(nb::dlpack::dtype_code code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

}  // namespace

nb::object tuple_of(const Shape& values) {
  nb::object tuple = owned(PyTuple_New(std::ssize(values)));
  for (std::size_t i = 0; i < values.size(); ++i) PyTuple_SetItem(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  return tuple;
}

nb::object interned(const char* name) { return owned(PyUnicode_InternFromString(name)); }

nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

Shape shape_of(nb::handle sequence) {
  Shape shape(nb::len(sequence));
  for (std::size_t i = 0; i < shape.size(); ++i) shape[i] = nb::cast<std::int64_t>(sequence[i]);
  return shape;
}

Tensors::Tensors(nb::handle torch)
    : tensor_type_(torch.attr("Tensor")),
      parameter_type_(torch.attr("nn").attr("Parameter")),
      is_neg_(tensor_type_.attr("is_neg")),
      // Inductor's code allocates with this. Unlike `torch.empty`, it does not go through the dispatcher.
      empty_strided_(torch.attr("_C").attr("_dynamo").attr("guards").attr("_empty_strided_cpu")),
      thread_count_(torch.attr("get_num_threads")),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      is_inference_mode_(torch.attr("is_inference_mode_enabled")),
      is_forward_grad_enabled_(torch.attr("_C").attr("_is_fwd_grad_enabled")),
      backward_pass_(torch.attr("_C").attr("_current_graph_task_id")),
      forward_ad_(torch.attr("autograd").attr("forward_ad")),
      types_{{torch.attr("float32"), exchanged(nb::dlpack::dtype_code::Float, 32), DType::kF32},
             {torch.attr("bfloat16"), exchanged(nb::dlpack::dtype_code::Bfloat, 16), DType::kBF16},
             {torch.attr("float16"), exchanged(nb::dlpack::dtype_code::Float, 16), DType::kF16}},
      describe_(exchange_table(torch).describe) {}

bool Tensors::is_ordinary(nb::handle object) const {
  return object.type().is(tensor_type_) || object.type().is(parameter_type_);
}

std::optional<PlainTensor> Tensors::plain(nb::handle object) const {
  if (!is_ordinary(object)) return std::nullopt;
  nb::dlpack::dltensor seen;
  if (describe_(object.ptr(), &seen) != 0) {  // It is sparse, nested, quantized or on the meta device.
    PyErr_Clear();
    return std::nullopt;
  }
  const auto type = std::ranges::find(types_, seen.dtype, &Type::exchanged);
  if (seen.device.device_type != nb::device::cpu::value || seen.data == nullptr || type == types_.end())
    return std::nullopt;
  if (is_neg_(object).ptr() == Py_True) return std::nullopt;
  PlainTensor tensor{static_cast<std::byte*>(seen.data) + seen.byte_offset, type->ours,
                     std::span(seen.shape, seen.ndim), std::span(seen.strides, seen.ndim), true};
  std::int64_t count = 1;
  for (int dim = seen.ndim - 1; dim >= 0; --dim) {
    tensor.is_contiguous &= seen.shape[dim] == 1 || seen.strides[dim] == count;
    count *= seen.shape[dim];
  }
  return count == 0 ? std::nullopt : std::optional(tensor);
}

bool Tensors::is_inferring() const {
  if (is_grad_enabled_().ptr() == Py_True) return false;
  if (is_inference_mode_().ptr() == Py_True) return true;
  return is_forward_grad_enabled_().ptr() == Py_True && nb::cast<std::int64_t>(backward_pass_()) == -1 &&
         nb::cast<int>(forward_ad_.attr(level_)) == -1;
}

std::optional<DType> Tensors::dtype_of(nb::handle torch_dtype) const {
  const auto type = std::ranges::find_if(types_, [&](const Type& each) { return each.theirs.is(torch_dtype); });
  return type == types_.end() ? std::nullopt : std::optional(type->ours);
}

std::pair<nb::object, void*> Tensors::empty(const Shape& shape, DType dtype) const {
  const Type& type = *std::ranges::find(types_, dtype, &Type::ours);
  nb::object tensor = empty_strided_(tuple_of(shape), tuple_of(internal::row_major(shape).strides), type.theirs);
  nb::dlpack::dltensor seen;
  if (describe_(tensor.ptr(), &seen) != 0) throw nb::python_error();
  return {std::move(tensor), seen.data};
}

}  // namespace headrace::binding
