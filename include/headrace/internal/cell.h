// The object behind a handle, in Python and in LibTorch.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "headrace/internal/edit_lock.h"
#include "headrace/weight_store.h"

namespace headrace::internal {

class Cell;

// What is added to each row of a product: a row in ordinary memory, a cell's values from `first` on, or nothing. Either
// is taken in the dtype of the product's input.
struct Bias {
  const void* data = nullptr;
  const Cell* cell = nullptr;
  std::int64_t first = 0;
};

// The current weight of one tensor and its views. Weights are immutable, so an edit puts a new one here. An edit is
// atomic: edits from several threads all take effect, a reader sees all of one or none of it, and one that fails
// changes nothing. All methods are thread-safe.
class Cell {
 public:
  // Counts the times that the weight was replaced.
  using Version = std::uint64_t;

  struct Contents {
    // There is none while the values change where they rest, as a sharded parameter's do. The front end has those.
    std::optional<Weight> weight;
    // Whether an edit has widened it from a format with scales. A save must then widen the model's other weights too.
    bool lost_scales = false;
    Version version = 0;
  };

  // Edits keep the name, shape and use of `layout`, and go to `store`.
  Cell(WeightStore store, const WeightLayout& layout, Contents contents);
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;

  CellId id() const { return id_; }
  const Shape& shape() const { return layout_.shape; }
  Contents contents() const;
  Version version() const;
  // Throws ArgumentError if it has none.
  Weight weight() const;

  // A cell with the same contents, at no cost. Later edits are not shared.
  std::shared_ptr<Cell> fork() const;
  // A cell that takes this one's place with a copy of `values`, which may have another shape.
  std::shared_ptr<Cell> successor(const Shape& shape, std::span<const std::byte> values, DType dtype,
                                  const Execution& execution) const;

  // As Weight::multiply. False, with nothing written, if that does not take the view.
  bool multiply(const ConstActivations& x, const View& view, const Bias& bias, const Activations& y,
                const Execution& execution) const;
  // For a view of [groups, inputs, outputs]: the rows of x up to each of `ends` times that group's matrix, and zeros
  // for the rest. Only the matrices that get rows are read, all at once. False also if `ends` do not suit x.
  bool multiply_groups(const ConstActivations& x, const View& stack, std::span<const std::int64_t> ends,
                       const Activations& y, const Execution& execution) const;

  // Each of these takes the cell's EditLock, and leaves a weight of `dtype`.
  //
  // `change` gets the values in [first, end) a few rows at a time, and may write to them.
  void edit(std::int64_t first, std::int64_t end, DType dtype, const WeightStore::Edit& change,
            const Execution& execution);
  // Copies `values` over those from `first` on. A caller that made them from the old ones holds an EditLock since
  // before it read those, and passes the version that it read.
  void write(std::int64_t first, std::span<const std::byte> values, DType dtype, std::optional<Version> made_from,
             const Execution& execution);
  // The same for some entries of the first dimension, whose numbers must increase.
  void write_entries(std::span<const std::int64_t> entries, std::span<const std::byte> values, DType dtype,
                     std::optional<Version> made_from, const Execution& execution);

  // Takes a weight of the same shape as it is, or gives its own up.
  void replace(std::optional<Weight> weight, const Execution& execution);

  // Throws ArgumentError if the weight was replaced since. Under an EditLock only the same thread can have done that.
  void check_version(Version version) const;

 private:
  WeightLayout edited_layout(DType dtype) const;
  Weight holding(std::span<const std::byte> values, DType dtype, const Execution& execution);
  // Commits what `make` returns, under the cell's EditLock, unless the weight is no longer the one it was made from.
  void update(std::optional<Version> made_from, const Execution& execution, const std::function<Weight()>& make);
  void commit(std::optional<Weight> weight);

  WeightStore store_;
  const WeightLayout layout_;
  Contents contents_;
  const CellId id_;
};

}  // namespace headrace::internal
