// A Device that decodes quantized weights itself. For any other the host decodes them, and sends floats.
#pragma once

#include <span>

#include "headrace/device.h"
#include "headrace/internal/device_program.h"

namespace headrace::internal {

class DecodingDevice : public Device {
 public:
  // Queues them on kCompute, in order.
  virtual void start_steps(std::span<const DeviceStep> steps) = 0;
};

}  // namespace headrace::internal
