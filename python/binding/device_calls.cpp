#include "device_calls.h"

#include <vector>

#include "convert.h"
#include "headrace/internal/device_operations.h"

namespace headrace::binding {

nb::object DeviceCalls::run(const Call& call) const {
  nb::object pipeline;
  std::vector<internal::WholeWeight> weights;
  for (const nb::handle each : call.arguments) {
    if (kernels_.tensors().is_ordinary(each) || is_plain_value(each)) continue;
    if (!kernels_.is_handle(each)) return nb::none();
    const nb::object cell = each.attr(attributes_.cell);
    nb::object own = cell.attr(on_device_);
    const std::optional<DType> dtype = kernels_.tensors().dtype_of(each.attr(attributes_.dtype));
    if (own.is_none() || !dtype || (pipeline && !own.is(pipeline))) return nb::none();
    pipeline = std::move(own);
    weights.push_back({nb::cast<const internal::Cell&>(cell.attr(native_)).weight(), *dtype});
  }
  if (!pipeline) return nb::none();

  nb::object result = nb::none();
  const auto launch = [&](std::span<const std::uint64_t> offsets) {
    const nb::object view = pipeline.attr(memory_).attr(view_);
    std::vector<nb::object> plain;
    for (std::size_t i = 0, next = 0; i < call.arguments.size(); ++i) {
      nb::object each = call.arguments[i];
      if (kernels_.is_handle(each)) {
        const std::uint64_t skipped =
            nb::cast<std::uint64_t>(each.attr(attributes_.offset)) * element_bytes(weights[next].dtype);
        each = view(offsets[next++] + skipped, each.attr(attributes_.sizes), each.attr(attributes_.strides),
                    each.attr(attributes_.dtype));
      }
      plain.push_back(std::move(each));
    }
    result = call.with(plain);
  };
  auto& store = nb::cast<DeviceStore&>(pipeline.attr(store_));
  if (internal::with_residents(store, weights, launch)) return result;
  // A product with no rows needs no weight, and the general route fetches none for it.
  const nb::handle first = call.arguments[0];
  if (kernels_.tensors().is_ordinary(first) && nb::cast<std::int64_t>(first.attr(numel_)()) == 0) return result;
  const Execution execution = on(kernels_.tensors().threads());
  {
    const nb::gil_scoped_release released;
    internal::with_whole_weights(store, weights, execution, [&](std::span<const std::uint64_t> offsets) {
      const nb::gil_scoped_acquire gil;
      launch(offsets);
    });
  }
  return result;
}

}  // namespace headrace::binding
