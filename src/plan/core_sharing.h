// Whether to compute on one thread while the disk sets the pace. Not thread-safe.
#pragma once

#include <array>
#include <cstdint>

namespace headrace {

// OpenMP's threads spin while they wait, and may leave no core for the readers and the disk's interrupts: on one
// machine with two cores the disk then delivers 40% less. Whether that happens depends on the machine, so while
// operations wait for reads anyway, both ways are timed and the faster is kept.
class CoreSharing {
 public:
  bool computes_alone() const { return is_alone_; }

  // Reports a step that passed `bytes` of a weight to a computation. With `was_read`, a reading thread brought them.
  void note_step(std::uint64_t bytes, bool was_read, double stall_seconds, double work_seconds);

 private:
  void judge();

  bool is_alone_ = false;
  // These four are of the current period.
  bool has_read_ = false;
  double bytes_ = 0;
  double stall_seconds_ = 0;
  double work_seconds_ = 0;
  double rates_[2] = {};  // Bytes a second, on all threads and on one. Zero until it is measured.
  int periods_since_trial_ = 0;
};

// A product's time on one thread grows with its rows of inputs, so only products of about as many rows are compared.
class CoreSharingByRows {
 public:
  // Null beyond 16 rows, where one thread would not keep up with a disk.
  CoreSharing* of(std::int64_t rows);

 private:
  std::array<CoreSharing, 3> classes_;  // For up to 4, 8 and 16 rows.
};

}  // namespace headrace
