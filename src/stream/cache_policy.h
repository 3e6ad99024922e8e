// When to read through the page cache. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>

#include "headrace/file_system.h"

namespace headrace::detail {

// Filling the cache costs whole cores, and pays only if the bytes are still there on the next pass. Free memory says
// whether they should be. Whether they were is watched too, since other processes compete for it.
class CachePolicy {
 public:
  explicit CachePolicy(IoMode mode) : mode_(mode) {}

  bool may_use_cache() const { return mode_ != IoMode::kDirect; }
  void set_fits(bool streamed_bytes_fit) { fits_ = streamed_bytes_fit; }

  // For bytes that are not in the cache.
  Transfer choose(bool will_be_read_again) {
    if (mode_ != IoMode::kAuto) return mode_ == IoMode::kCached ? Transfer::kBuffered : Transfer::kDirect;
    if (!will_be_read_again || !fits_) return Transfer::kDirect;
    return trust_ >= 0 || ++distrusted_reads_ % kReadsPerTrial == 0 ? Transfer::kBuffered : Transfer::kDirect;
  }

  // Of bytes that were left in the cache.
  void report(bool still_there) { trust_ = std::clamp(trust_ + (still_there ? 1 : -4), -8, 8); }

 private:
  static constexpr std::uint64_t kReadsPerTrial = 64;

  IoMode mode_;
  bool fits_ = false;
  int trust_ = 0;
  std::uint64_t distrusted_reads_ = 0;
};

}  // namespace headrace::detail
