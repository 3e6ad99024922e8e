// What a handle is: a tensor with a dispatch key of its own, whose storage names a weight and has no data.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <map>
#include <memory>
#include <optional>

#include "headrace/internal/cell.h"
#include "headrace/shard.h"
#include "headrace/weight_store.h"

namespace headrace::libtorch {

// It lies below autograd and above the CPU, and LibTorch itself gives it to no tensor.
inline constexpr c10::DispatchKey kHandleKey = c10::DispatchKey::CustomRNGKeyId;

struct Original;

// The engine's cell, or a shard, as a storage. Views share their storage, so LibTorch's own kernels make them.
class Cell final : public c10::StorageImpl {
 public:
  struct Contents {
    std::string name;
    Shape shape;
    std::shared_ptr<WeightStore> store;  // Null if it has no values.
    std::optional<Weight> weight;
    std::shared_ptr<Shard> shard;                // In place of a weight.
    std::shared_ptr<const Original> original{};  // Set if the model has quantized weights.
  };

  Cell(const Contents& contents, at::ScalarType dtype);
  // It has the values of `original`, at no cost. Later edits are not shared.
  Cell(const Cell& original, at::ScalarType dtype);

  const std::string& name() const { return name_; }
  const Shape& shape() const { return shape_; }
  const std::shared_ptr<WeightStore>& store() const { return store_; }
  const std::shared_ptr<Shard>& shard() const { return shard_; }
  const Original* original() const { return original_.get(); }
  bool is_edited() const { return own_ && own_->version() > 0; }
  bool has_values() const { return store_ != nullptr; }
  // Whether an edit has widened it from a format with scales.
  bool lost_scales() const { return own_ && own_->contents().lost_scales; }
  // Over a network this is a round. Throws ArgumentError if it has no values.
  Weight weight() const;
  StorageFormat format() const;

  // The engine's cell. Throws ArgumentError if it is sharded or has no values.
  internal::Cell& editable() const;
  // Takes over a contiguous tensor's values, in place of those from `first` on. See internal::Cell::write.
  void write(std::int64_t first, const at::Tensor& values, std::optional<internal::Cell::Version> made_from = {});
  // `change` gets the values in [first, end) a few rows at a time, after the number of the first, and may write to
  // them.
  using Change = std::function<void(std::int64_t first, const at::Tensor& values)>;
  void edit(std::int64_t first, std::int64_t end, at::ScalarType dtype, const Change& change);

 private:
  void check_has_values() const;

  const std::string name_;
  const Shape shape_;
  const std::shared_ptr<WeightStore> store_;
  const std::shared_ptr<Shard> shard_;
  const std::shared_ptr<const Original> original_;
  std::shared_ptr<internal::Cell> own_;  // Null if it is sharded or has no values.
};

// Null for an ordinary tensor.
Cell* cell_of(const at::TensorBase& tensor);

// All of a new cell.
at::Tensor make_handle(const Cell::Contents& contents, at::ScalarType dtype);
// The same view of a cell with the same values, which later edits do not share.
at::Tensor forked(const at::Tensor& handle, at::ScalarType dtype);

// Gives tensors that keep the values of this moment, so that no part of an operator sees another thread's later edit.
// Ordinary tensors, sharded ones and the views of `edited` stand for themselves.
class Snapshot {
 public:
  explicit Snapshot(const Cell* edited = nullptr) : edited_(edited) {}
  at::Tensor of(const at::Tensor& tensor);

 private:
  const Cell* edited_;
  std::map<const Cell*, c10::intrusive_ptr<Cell>> forks_;
};

// Whether a handle shows its cell as that is.
bool is_whole(const at::Tensor& handle);
// How many elements lie from a view's first to its last.
std::int64_t span_of(const at::Tensor& view);

// An ordinary tensor with a handle's values and strides, outside the budget. Any other tensor stands for itself.
at::Tensor values_of(const at::Tensor& tensor);
// The values that any tensor has now.
Weight current_weight(const at::Tensor& tensor);

// Gives every operator its way with handles, once.
void register_handle_kernels();

}  // namespace headrace::libtorch
