#include "cell.h"

#include "convert.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace::libtorch {
namespace {

at::Tensor handle_on(c10::intrusive_ptr<Cell> cell, at::ScalarType dtype) {
  register_handle_kernels();
  return at::detail::make_tensor<c10::TensorImpl>(c10::Storage(std::move(cell)),
                                                  c10::DispatchKeySet({c10::DispatchKey::CPU, kHandleKey}),
                                                  c10::scalarTypeToTypeMeta(dtype));
}

at::Tensor same_view_of(c10::intrusive_ptr<Cell> cell, const at::Tensor& handle, at::ScalarType dtype) {
  at::Tensor twin = handle_on(std::move(cell), dtype);
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(handle.sizes(), handle.strides(), handle.storage_offset());
  return twin;
}

}  // namespace

Cell::Cell(const Contents& contents, at::ScalarType dtype)
    : StorageImpl(use_byte_size_t(), static_cast<std::int64_t>(element_count(contents.shape) * c10::elementSize(dtype)),
                  at::DataPtr(nullptr, at::Device(at::kCPU)), nullptr, false),
      name_(contents.name),
      shape_(contents.shape),
      store_(contents.store),
      shard_(contents.shard),
      original_(contents.original) {
  if (contents.weight) {
    own_ =
        std::make_shared<internal::Cell>(*store_, contents.weight->layout(), internal::Cell::Contents{contents.weight});
  }
  release_data_and_set_meta_custom_data_ptr_error_msg_(
      c10::str("The streamed weight ", in_quotes(name()),
               " has no address. Use .clone() for a copy that has one, or headrace's save to write the model."));
}

Cell::Cell(const Cell& original, at::ScalarType dtype)
    : Cell({original.name_, original.shape_, original.store_, std::nullopt, original.shard_, original.original_},
           dtype) {
  if (original.own_) own_ = original.own_->fork();
}

void Cell::check_has_values() const {
  if (has_values()) return;
  throw ArgumentError(c10::str("A parameter of the shape ", format_shape(shape()),
                               " was built under init_empty_weights, and has no values. Fill it with stream or load."));
}

Weight Cell::weight() const {
  check_has_values();
  return shard() ? shard()->gathered() : own_->weight();
}

StorageFormat Cell::format() const {
  return shard() ? StorageFormat{shard()->layout().dtype} : weight().layout().format;
}

internal::Cell& Cell::editable() const {
  check_has_values();
  if (own_) return *own_;
  throw ArgumentError(c10::str("The sharded parameter ", in_quotes(name()),
                               " is changed by its trainer alone. Edit it before initialize."));
}

void Cell::write(std::int64_t first, const at::Tensor& values, std::optional<internal::Cell::Version> made_from) {
  const at::Tensor plain = values.resolve_conj().resolve_neg();
  editable().write(first, bytes_of(plain), engine_dtype(plain.scalar_type()), made_from, execution());
}

void Cell::edit(std::int64_t first, std::int64_t end, at::ScalarType dtype, const Change& change) {
  const auto on_bytes = [&](std::int64_t at, std::span<std::byte> part) {
    change(at, tensor_on(part, dtype, nullptr));
  };
  editable().edit(first, end, engine_dtype(dtype), on_bytes, execution());
}

Cell* cell_of(const at::TensorBase& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kHandleKey) || !tensor.has_storage()) return nullptr;
  return dynamic_cast<Cell*>(tensor.storage().unsafeGetStorageImpl());
}

at::Tensor make_handle(const Cell::Contents& contents, at::ScalarType dtype) {
  at::Tensor handle = handle_on(c10::make_intrusive<Cell>(contents, dtype), dtype);
  handle.unsafeGetTensorImpl()->set_sizes_contiguous(contents.shape);
  return handle;
}

at::Tensor forked(const at::Tensor& handle, at::ScalarType dtype) {
  return same_view_of(c10::make_intrusive<Cell>(*cell_of(handle), dtype), handle, dtype);
}

at::Tensor Snapshot::of(const at::Tensor& tensor) {
  const Cell* const cell = cell_of(tensor);
  if (cell == nullptr || cell == edited_ || cell->shard()) return tensor;
  c10::intrusive_ptr<Cell>& fork = forks_[cell];
  if (!fork) fork = c10::make_intrusive<Cell>(*cell, tensor.scalar_type());
  return same_view_of(fork, tensor, tensor.scalar_type());
}

bool is_whole(const at::Tensor& handle) {
  return handle.sizes().equals(cell_of(handle)->shape()) && handle.storage_offset() == 0 && handle.is_contiguous();
}

std::int64_t span_of(const at::Tensor& view) {
  std::int64_t span = view.numel() > 0 ? 1 : 0;
  for (std::int64_t dim = 0; span > 0 && dim < view.dim(); ++dim) span += (view.size(dim) - 1) * view.stride(dim);
  return span;
}

at::Tensor values_of(const at::Tensor& tensor) {
  const Cell* const cell = cell_of(tensor);
  if (cell == nullptr) return tensor;
  at::Tensor values = read(cell->weight(), tensor.storage_offset(), span_of(tensor), tensor.scalar_type());
  values.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  return values;
}

Weight current_weight(const at::Tensor& tensor) {
  const Cell* const cell = cell_of(tensor);
  return cell != nullptr && is_whole(tensor) ? cell->weight() : weight_of(values_of(tensor));
}

}  // namespace headrace::libtorch
