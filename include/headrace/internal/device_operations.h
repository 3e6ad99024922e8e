// What a front end can ask of a DeviceStore beyond its own methods. They are thread-safe, as those are.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "headrace/device.h"

namespace headrace::internal {

// Rows that must be widened to `offset`, as by Device::start_widening, before a part has its values.
struct Widening {
  DeviceRows source;
  std::uint64_t offset = 0;
};

// A weight whose product chooses among experts that may need copies.
struct Router {
  std::optional<Weight> next;  // The next layer's, which names most of its experts when it is given the same input.
};

// As DeviceStore::multiply, but `launch` does the widening of plain and row-scaled weights itself, so that it can fold
// some of it into the product. If the weight is a router, the caller should go on to `guess_experts`.
std::optional<Router> multiply_as_stored(
    DeviceStore& store, const Weight& weight, const View& view, DType dtype, const Execution& execution,
    const std::function<void(const DevicePart&, const std::optional<Widening>&)>& launch);

// Starts to fetch the experts that are likely in a router's layer and in the next. It takes whole rows of both
// routers' scores for the same inputs.
void guess_experts(DeviceStore& store, const Weight& router, std::span<const float> scores,
                   std::span<const float> next_scores, const Execution& execution);

// Values [first, end) of a weight.
struct ValueRange {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

// Says that a router has chosen these experts, in the order of their use, and starts to fetch them.
void choose_experts(DeviceStore& store, const Weight& weight, std::span<const ValueRange> experts,
                    const Execution& execution);

struct WholeWeight {
  Weight weight;
  DType dtype = DType::kF32;
};

// If each weight rests on the device in one block and in that dtype, passes their offsets to `launch`. Otherwise, or if
// another thread is using the store or one of them is a Router, it returns false. It never waits, and calls nothing
// that takes a host's lock.
bool with_residents(DeviceStore& store, std::span<const WholeWeight> weights,
                    const std::function<void(std::span<const std::uint64_t>)>& launch);

// As `with_residents`, but a weight may also be one piece that has yet to be copied, or decoded. It waits as a lease
// does. It returns false for a Router, for experts that are not resident, for a weight that comes twice, and for one
// that a product would take in parts or widen itself.
bool with_whole_weights(DeviceStore& store, std::span<const WholeWeight> weights, const Execution& execution,
                        const std::function<void(std::span<const std::uint64_t>)>& launch);

// How many bytes of quantized weights can stay on the device while others stream.
std::uint64_t resident_room(DeviceStore& store);

// As the host's `set_favoured`, for the weights of `host` on this device.
void set_favoured(DeviceStore& store, const WeightStore& host, bool is_favoured);

// Copies a weight to the device if all of it is meant to stay there and is not there yet.
void settle(DeviceStore& store, const Weight& weight, DType dtype, const Execution& execution);

}  // namespace headrace::internal
