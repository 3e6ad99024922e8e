// A Device that decodes quantized weights itself. For any other the host decodes them, and sends floats.
#pragma once

#include <span>

#include "headrace/device.h"
#include "headrace/internal/codec.h"

namespace headrace::internal {

class DecodingDevice : public Device {
 public:
  // Queues them on kCompute, in order.
  virtual void start_steps(std::span<const DeviceStep> steps) = 0;
  // Queues one kernel that does all the steps for these rows, and needs no scratch. It writes them as a dense matrix,
  // a whole number of rows after an offset that is a multiple of 16. False if it has no such kernel for them.
  virtual bool start_fused(const PlacedRows& /*rows*/, std::uint64_t /*offset*/, DType /*dtype*/) { return false; }
};

}  // namespace headrace::internal
