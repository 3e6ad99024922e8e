// Weights that rest somewhere cheap, and are usable within a budget at the moment an operation needs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/file_system.h"
#include "headrace/kernels.h"
#include "headrace/progress.h"
#include "headrace/residency.h"

namespace headrace {

// Where weights rest. Its bytes must not change while a weight refers to them. Called from several threads at once.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // As File::read_at_least.
  virtual void read_at_least(std::uint64_t offset, std::span<std::byte> buffer, std::size_t needed_bytes,
                             Transfer transfer) const = 0;
  // Whether reading the range costs no more than a copy. Only a hint. It must not block, throw or call the store.
  virtual bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) const { return false; }
  // Not null if the bytes are in memory already. They are then used where they are, and take none of the budget.
  virtual const std::byte* address() const { return nullptr; }
  // Not null if the bytes are those of a file, at the same offsets.
  virtual std::shared_ptr<const File> file() const { return nullptr; }
};

// Some of a weight's rows.
struct Extent {
  std::shared_ptr<const WeightSource> source;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

Extent file_extent(std::shared_ptr<const File> file, std::uint64_t offset, std::uint64_t bytes);
inline Extent extent_of(const TensorInfo& tensor) { return file_extent(tensor.file, tensor.offset, tensor.bytes); }
// `owner` keeps the memory alive.
Extent memory_extent(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

struct StoreStats {
  std::uint64_t budget_bytes = 0;
  std::uint64_t held_bytes = 0;  // Resident, in flight, leased, scratch and padding.
  std::uint64_t peak_bytes = 0;
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_written = 0;
  double stall_seconds = 0;           // Spent by operations waiting for reads.
  std::uint64_t prefetch_hits = 0;    // Streamed panels that were read ahead, or foreseen and found in the page cache.
  std::uint64_t prefetch_misses = 0;  // Those that were not.
};

namespace detail {
class BudgetState;
class StoreState;
struct StoreAccess;
struct WeightState;
}  // namespace detail

// Memory for weights that several stores share. It goes to the store that is in use, and a store's part is free again
// when its last weight is gone. Copies refer to the same budget. All methods are thread-safe.
class Budget {
 public:
  // Throws BudgetError if no store can work in so little.
  explicit Budget(std::uint64_t bytes);
  // The one that all stores share which were given no budget. Its size is default_budget() when the first of them is
  // made, and it ends with the last.
  static Budget by_default();

  std::uint64_t bytes() const;
  // Covers all its stores, those that are gone too.
  StoreStats stats() const;

  friend bool operator==(const Budget&, const Budget&) = default;

 private:
  friend struct detail::StoreAccess;
  explicit Budget(std::shared_ptr<detail::BudgetState> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::BudgetState> state_;
};

struct StoreOptions {
  std::optional<std::uint64_t> budget_bytes{};  // For a budget of the store's own.
  IoMode io = IoMode::kAuto;
  std::filesystem::path offload_dir{};  // For weights that have no file. Empty means a temporary folder on a disk.
  FileSystem* file_system = nullptr;    // For offload_dir; null for the local one. It must outlive the store.
  std::optional<Budget> budget{};       // In place of budget_bytes. With neither, it is Budget::by_default().
  bool exact = false;  // No product with its weights rounds its activations, whatever Execution::may_round says.
};

// How one operation runs.
struct Execution {
  int threads = 1;
  Gemm* gemm = nullptr;  // For products with many rows. Without it they run in registers too.
  // Called about every 50 ms during a long operation, on its thread, with no lock held. It may throw to stop it.
  std::function<void()> check_interrupt{};
  // Lets a product with whole rows of an [out, in] weight in one of GGUF's block types round its activations to 8 bits,
  // which is several times faster. Products with weights in any other format are always exact.
  bool may_round = false;
};

// A strided view of a weight's values, counted in elements. Empty `sizes` with no `strides` is a scalar.
struct View {
  Shape sizes;
  Shape strides;
  std::int64_t offset = 0;
};

// A contiguous matrix of activations, in float32, bfloat16 or float16.
template <typename Void>
struct BasicActivations {
  Void* data = nullptr;
  DType dtype = DType::kF32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};
using Activations = BasicActivations<void>;
using ConstActivations = BasicActivations<const void>;

class Weight;

// A range of a weight's values, in the dtype asked for. A `count` of -1 means all from `first` on.
struct LeaseRequest {
  const Weight* weight = nullptr;
  DType dtype = DType::kF32;
  std::int64_t first = 0;
  std::int64_t count = -1;
  bool writable = false;  // A private copy even where the stored bytes could be lent. Writes do not reach the weight.
};

// Values in memory that counts against the budget until the last copy of the lease is gone. It keeps its store alive.
class Lease {
 public:
  Lease(std::span<std::byte> bytes, std::shared_ptr<const void> owner) : bytes_(bytes), owner_(std::move(owner)) {}
  // Aligned for the dtype. Not to be written to unless the request was writable.
  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
  std::shared_ptr<const void> owner_;
};

// An immutable weight in a store. Copies refer to the same weight, which leaves the store with the last of them and
// keeps the store alive until then. All methods are thread-safe, and may throw CheckpointError and BudgetError.
class Weight {
 public:
  const WeightLayout& layout() const;

  // Whether `multiply` takes this view: a matrix that is a block of the weight's rows and columns, or the transpose of
  // one, in a dtype that the kernels compute on.
  bool can_multiply(const View& view) const;
  // y = x @ view, plus `bias` (one row) if it has data. The weight passes through in panels, so it may exceed the
  // budget. Sums are kept in float32, though a long product in bfloat16 may round each panel's share of one to that
  // dtype first. It may ask the system to back a large `y` with huge pages.
  void multiply(const ConstActivations& x, const View& view, const ConstActivations& bias, const Activations& y,
                const Execution& execution) const;

  // Says that the values from `first` to `end` are about to be used, as those of experts are once a router has chosen.
  // Only a hint, which lapses when a weight that is not routed is used. Throws RangeError.
  void prefetch(std::int64_t first, std::int64_t end) const;

  // Treats the weight as a table whose entries are its first dimension, and writes entry `indices[i]` as the i-th of
  // `destination`. Reads only those entries. Throws RangeError.
  void gather(std::span<const std::int64_t> indices, void* destination, DType dtype, const Execution& execution) const;

  // Writes `count` values from `first` on into the caller's memory, a panel at a time.
  void read(std::int64_t first, std::int64_t count, void* destination, DType dtype, const Execution& execution) const;
  // Writes the bytes from `offset` on that the weight would have in `format`: whole values, or whole rows if it is
  // scaled. Values too large for it are clamped; returns their number.
  std::uint64_t read_as(StorageFormat format, std::uint64_t offset, std::span<std::byte> destination,
                        const Execution& execution) const;

 private:
  friend struct detail::StoreAccess;
  explicit Weight(std::shared_ptr<detail::WeightState> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::WeightState> state_;
};

// Writes rows [first_row, first_row + rows) of a new weight into `destination`, in that weight's format.
using RowWriter = std::function<void(std::int64_t first_row, std::int64_t rows, std::span<std::byte> destination)>;

struct Conversion {
  Weight weight;
  std::uint64_t clamped = 0;  // Finite values that were too large for the new type.
};

// Holds one model's weights within a budget: a fixed resident set, and a ring that is filled ahead of use in the order
// that the weights were used before. That order is only a hint. Copies refer to the same store. All methods are
// thread-safe, and a forked child may go on using the store.
class WeightStore {
 public:
  // Throws BudgetError if no store can work in so little.
  explicit WeightStore(const StoreOptions& options = {});

  // Adds a weight that rests in `extents`, one after another, each holding whole rows. Reads nothing.
  Weight add(WeightLayout layout, const std::vector<Extent>& extents);
  Weight add(const TensorInfo& tensor, WeightUse use = WeightUse::kProduct);
  // Adds a weight that has no place to rest. It stays in memory while it is resident, and is otherwise written to
  // offload_dir, once.
  Weight add(WeightLayout layout, const RowWriter& write_rows);

  // The same, with the values of a weight of any store, converted to `layout.format`. The shapes must be equal.
  Conversion add_converted(WeightLayout layout, const Weight& source, const Execution& execution);

  // The same, with the values of `source` in `layout.format`, which is a plain dtype, after `edit` has had each run of
  // them that lies in [first, end). So the weight need not fit in the budget. Panels outside that range are not copied
  // but shared, if the source is this store's and the dtype holds its values exactly.
  using Edit = std::function<void(std::int64_t first, std::span<std::byte> values)>;
  Weight add_edited(WeightLayout layout, const Weight& source, std::int64_t first, std::int64_t end, const Edit& edit,
                    const Execution& execution);

  // Chooses the resident set now, and reads it. Optional: operations do both as they go.
  void load_resident(const Progress& progress = {});

  // Takes all the leases of one operation at once, on the weights of any stores that share this one's budget. Throws
  // BudgetError if they cannot fit together.
  std::vector<Lease> lease(std::span<const LeaseRequest> requests, const Execution& execution);
  // As `lease`, for requests that the calling thread uses only inside `use`. Other threads that are short of memory
  // wait for these to end, where they would refuse to wait for leases that might never do so.
  void with_leases(std::span<const LeaseRequest> requests, const Execution& execution,
                   const std::function<void(std::vector<Lease>)>& use);

  // The size is the whole budget's. The other figures are this store's own.
  StoreStats stats() const;
  Budget budget() const;
  // As they were given to the constructor.
  const StoreOptions& options() const;

  friend bool operator==(const WeightStore&, const WeightStore&) = default;

 private:
  friend struct detail::StoreAccess;
  std::shared_ptr<detail::StoreState> state_;
};

// A weight in a small store of its own, for reading once. Values of 4 bits count as the bytes that hold their pairs.
Weight standalone_weight(const Shape& shape, StorageFormat format, const std::vector<Extent>& extents);
// The former name of `standalone_weight`.
Weight passing_weight(const Shape& shape, StorageFormat format, const std::vector<Extent>& extents);

// For saving a weight in `format`.
ByteWriter writer_of(Weight weight, StorageFormat format, Execution execution = {});

}  // namespace headrace
