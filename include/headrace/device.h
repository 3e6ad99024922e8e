// Streaming to an accelerator: from a WeightStore, through pinned memory, into a budget on the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "headrace/weight_store.h"

namespace headrace {

// Rows of a weight as they are stored, one after another in the device's memory.
struct DeviceRows {
  std::uint64_t offset = 0;
  StorageFormat format;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

// An accelerator, supplied by the front end. It is called only on threads that called the engine, and may throw.
class Device {
 public:
  // Each runs its work in order. kCompute is whichever stream the calling thread launches its own work on.
  enum class Stream : std::uint8_t { kCompute, kCopy };
  using Event = std::shared_ptr<void>;

  virtual ~Device() = default;

  // Frees its one block of memory and makes another, in which offsets count. Nothing is running on the old one.
  virtual void allocate(std::uint64_t bytes) = 0;
  // False if it cannot. Copies then work all the same, and it is not asked again.
  virtual bool pin(std::span<std::byte> host) = 0;
  virtual void unpin(std::span<std::byte> host) = 0;

  // These four only queue work. The copy goes on kCopy, and the widening, which applies the scales, on kCompute.
  virtual void start_copy(std::span<const std::byte> host, std::uint64_t offset) = 0;
  virtual void start_widening(const DeviceRows& source, std::uint64_t offset, DType dtype) = 0;
  virtual Event record(Stream stream) = 0;
  virtual void hold_back(Stream stream, const Event& until) = 0;

  virtual bool is_done(const Event& event) = 0;
  // These two block the calling thread: until the event, and until all streams are idle.
  virtual void wait(const Event& event) = 0;
  virtual void synchronize() = 0;
};

// A block of a product's weight on the device, in the dtype asked for.
struct DevicePart {
  std::uint64_t offset = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;  // In elements.
  std::int64_t first = 0;       // Its first row is this output, or with kInOut this input.
  Orientation orientation = Orientation::kOutIn;
};

struct DeviceStats {
  std::uint64_t budget_bytes = 0;
  std::uint64_t held_bytes = 0;
  std::uint64_t peak_bytes = 0;
  std::uint64_t bytes_copied = 0;
  std::uint64_t prefetch_hits = 0;  // Pieces whose copy began before they were asked for.
  std::uint64_t prefetch_misses = 0;
};

namespace detail {
struct DeviceState;
}

// Holds weights of any WeightStore on a device, within a budget: a fixed resident set, and a ring that is filled ahead
// of use on a side stream. Nothing is ever copied back. Copies refer to the same store. It is thread-safe, and runs one
// operation at a time. Operations may throw BudgetError and CheckpointError.
class DeviceStore {
 public:
  DeviceStore(std::shared_ptr<Device> device, std::uint64_t budget_bytes);

  // Optional: it gives the first guess at the order, and lets the weight be planned for. It does not keep it alive.
  void add(const Weight& weight);
  // Chooses the resident set now, and copies it. Optional too. Throws BudgetError if a weight could not be used.
  void load_resident(const Execution& execution);

  // Passes the view, which Weight::can_multiply must take, to `launch` in parts. Each is good for the work that
  // `launch` queues on kCompute.
  void multiply(const Weight& weight, const View& view, DType dtype, const Execution& execution,
                const std::function<void(const DevicePart&)>& launch);
  // The same for the leases of one operation, of which `launch` gets the offsets.
  void with_leases(std::span<const LeaseRequest> requests, const Execution& execution,
                   const std::function<void(std::vector<std::uint64_t>)>& launch);

  DeviceStats stats() const;

 private:
  friend struct detail::DeviceState;
  std::shared_ptr<detail::DeviceState> state_;
};

}  // namespace headrace
