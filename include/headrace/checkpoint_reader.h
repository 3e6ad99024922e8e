// Reading many whole tensors: few large requests in file order, on several threads, through a bounded buffer.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/kernels.h"
#include "headrace/progress.h"

namespace headrace {

struct ReadOptions {
  IoMode io = IoMode::kAuto;  // Auto uses the page cache only for bytes that are there already.
  int threads = 8;            // Each has a buffer of 4 MiB.
  Progress progress;
};

struct TensorRead {
  const TensorInfo* tensor = nullptr;
  DType dtype = DType::kF32;         // The tensor's own, or one that `cast` takes it to. Scales are applied.
  std::span<std::byte> destination;  // Exactly as large as the result.
};

// Values too large for their new type are clamped. Returns how many were, for each read.
std::vector<std::uint64_t> read_tensors(std::span<const TensorRead> reads, const ReadOptions& options = {});

// Reads every byte, and counts the NaNs and infinities in each tensor.
std::vector<NonFinite> check_tensors(std::span<const TensorInfo> tensors, const ReadOptions& options = {});

}  // namespace headrace
