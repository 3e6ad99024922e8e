// What the steps of a DeviceProgram do to single values, in PTX. A register holds a value's bits with zeros above
// them. It has 64 bits for an int64, and 32 for any other dtype.
#pragma once

#include <span>
#include <string>

#include "headrace/internal/device_program.h"
#include "kernels/on_device/ptx.h"

namespace headrace::on_device {

inline Ptx::Kind register_for(std::int64_t bytes) { return bytes == 8 ? Ptx::Kind::kBits64 : Ptx::Kind::kBits32; }

// One value of a step's output, from one of each input. The step is no kSelect.
std::string apply_step(Ptx& ptx, const DeviceStep& step, std::span<const std::string> inputs);

// `count` bytes of a value of `bytes`, from the one numbered `first` on.
std::string bytes_within(Ptx& ptx, std::string value, std::int64_t bytes, const Index& first, std::int64_t count);

// Two values of `bytes` each, as one of twice as many.
std::string join_bytes(Ptx& ptx, const std::string& low, const std::string& high, std::int64_t bytes);

}  // namespace headrace::on_device
