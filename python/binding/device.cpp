// device.h, and the internal operations on a DeviceStore.
#include "headrace/device.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "headrace/internal/cuda_device.h"
#include "headrace/internal/device_operations.h"
#include "tensors.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

// The arguments of Python's `start_widening`. It needs the GIL.
nb::tuple widening_arguments(const DeviceRows& source, std::uint64_t offset, DType dtype) {
  return nb::make_tuple(source.offset, StorageFormat(source.format), source.rows, source.columns, offset, dtype);
}

// The last item is None for an array in the device's block, and else a constant's bytes.
nb::tuple described(const DeviceArray& array) {
  const nb::object constant =
      array.constant.empty() ? nb::none() : nb::object(nb::bytes(array.constant.data(), array.constant.size()));
  return nb::make_tuple(array.offset, tuple_of(array.sizes), tuple_of(array.strides), array.dtype, constant);
}

// Python gets each step as its operation, its number, and its arrays with the output first.
void start_steps_on(const nb::object& memory, std::span<const DeviceStep> steps) {
  const nb::gil_scoped_acquire gil;
  nb::list listed;
  for (const DeviceStep& step : steps) {
    nb::list arrays;
    arrays.append(described(step.output));
    for (const DeviceArray& input : step.inputs) arrays.append(described(input));
    listed.append(nb::make_tuple(step.operation, step.number, arrays));
  }
  memory.attr("start_steps")(listed);
}

// Calls the methods of the same names. A stream is passed as whether it is the copying one.
class PythonDevice final : public internal::DecodingDevice {
 public:
  explicit PythonDevice(nb::object device) : device_(shared_object(std::move(device))) {}

  void allocate(std::uint64_t bytes) override { call("allocate", bytes); }
  bool pin(std::span<std::byte> host) override { return call("pin", address_of(host), host.size()); }
  void unpin(std::span<std::byte> host) override { call("unpin", address_of(host)); }
  void start_copy(std::span<const std::byte> host, std::uint64_t offset) override {
    const nb::gil_scoped_acquire gil;
    call("start_copy", memory_view(host.data(), host.size()), offset);
  }
  void start_widening(const DeviceRows& source, std::uint64_t offset, DType dtype) override {
    const nb::gil_scoped_acquire gil;
    device_->attr("start_widening")(*widening_arguments(source, offset, dtype));
  }
  void start_steps(std::span<const DeviceStep> steps) override { start_steps_on(*device_, steps); }
  Event record(Stream stream) override {
    const nb::gil_scoped_acquire gil;
    return shared_object(device_->attr("record")(stream == Stream::kCopy));
  }
  void hold_back(Stream stream, const Event& until) override {
    call("hold_back", stream == Stream::kCopy, handle_of(until));
  }
  bool is_done(const Event& event) override { return call("is_done", handle_of(event)); }
  void wait(const Event& event) override { call("wait", handle_of(event)); }
  void synchronize() override { call("synchronize"); }

 private:
  static std::uintptr_t address_of(std::span<std::byte> host) { return reinterpret_cast<std::uintptr_t>(host.data()); }
  static nb::handle handle_of(const Event& event) { return *static_cast<const nb::object*>(event.get()); }

  // Whether it returned True.
  template <typename... Arguments>
  bool call(const char* name, Arguments&&... arguments) const {
    const nb::gil_scoped_acquire gil;
    return device_->attr(name)(std::forward<Arguments>(arguments)...).ptr() == Py_True;
  }

  std::shared_ptr<nb::object> device_;
};

// Python has the memory and the kernels, and the driver is called directly for the rest.
class TorchCudaDevice final : public internal::CudaDevice {
 public:
  TorchCudaDevice(nb::object memory, int index)
      : CudaDevice(internal::CudaDriver::of_system(), index),
        current_stream_(shared_object(memory.attr("current_stream"))),
        memory_(shared_object(std::move(memory))) {}

  bool pin(std::span<std::byte> host) override {
    if (CudaDevice::pin(host)) return true;
    const nb::gil_scoped_acquire gil;
    memory_->attr("warn_of_no_pinning")();
    return false;
  }
  void start_widening(const DeviceRows& source, std::uint64_t offset, DType dtype) override {
    const nb::gil_scoped_acquire gil;
    memory_->attr("start_widening")(*widening_arguments(source, offset, dtype));
  }
  void start_steps(std::span<const DeviceStep> steps) override { start_steps_on(*memory_, steps); }

 private:
  std::uint64_t allocate_block(std::uint64_t bytes) override {
    const nb::gil_scoped_acquire gil;
    memory_->attr("allocate")(bytes);
    return nb::cast<std::uint64_t>(memory_->attr("address")());
  }
  void* compute_stream() override {
    const nb::gil_scoped_acquire gil;
    return PyLong_AsVoidPtr((*current_stream_)().ptr());
  }

  std::shared_ptr<nb::object> current_stream_;
  std::shared_ptr<nb::object> memory_;
};

std::optional<internal::Router> multiply_on_device(DeviceStore& store, const Weight& weight, const View& view,
                                                   DType dtype, int threads, const nb::callable& launch) {
  const auto launch_part = [&](const DevicePart& part, const std::optional<internal::Widening>& widening) {
    const nb::gil_scoped_acquire gil;
    launch(part.offset, part.rows, part.columns, part.row_stride, part.first, part.orientation == Orientation::kOutIn,
           widening ? nb::object(widening_arguments(widening->source, widening->offset, dtype)) : nb::none());
  };
  return internal::multiply_as_stored(store, weight, view, dtype, on(threads), launch_part);
}

void choose_experts(DeviceStore& store, const Weight& weight,
                    const std::vector<std::pair<std::int64_t, std::int64_t>>& experts, int threads) {
  std::vector<internal::ValueRange> ranges;
  ranges.reserve(experts.size());
  for (const auto& [first, end] : experts) ranges.push_back({first, end});
  internal::choose_experts(store, weight, ranges, on(threads));
}

// What `launch` returns for the weight's offset, or None if it does not rest on the device in one block.
nb::object with_resident(DeviceStore& store, const Weight& weight, DType dtype, const nb::callable& launch) {
  nb::object result = nb::none();
  const internal::WholeWeight whole{weight, dtype};
  internal::with_residents(store, {&whole, 1},
                           [&](std::span<const std::uint64_t> offsets) { result = launch(offsets[0]); });
  return result;
}

nb::object with_device_leases(DeviceStore& store, const std::vector<Request>& wanted, int threads,
                              const nb::callable& launch) {
  nb::object result;
  const nb::gil_scoped_release released;
  store.with_leases(lease_requests(wanted), on(threads), [&](const std::vector<std::uint64_t>& offsets) {
    const nb::gil_scoped_acquire gil;
    result = launch(offsets);
  });
  return result;
}

}  // namespace

void bind_device(nb::module_& module) {
  nb::class_<DeviceStats>(module, "DeviceStats")
      .def_ro("budget_bytes", &DeviceStats::budget_bytes)
      .def_ro("held_bytes", &DeviceStats::held_bytes)
      .def_ro("peak_bytes", &DeviceStats::peak_bytes)
      .def_ro("bytes_copied", &DeviceStats::bytes_copied)
      .def_ro("prefetch_hits", &DeviceStats::prefetch_hits)
      .def_ro("prefetch_misses", &DeviceStats::prefetch_misses);
  nb::enum_<DeviceOperation>(module, "DeviceOperation")
      .value("copy", DeviceOperation::kCopy)
      .value("shift", DeviceOperation::kShift)
      .value("mask", DeviceOperation::kMask)
      .value("add_number", DeviceOperation::kAddNumber)
      .value("add", DeviceOperation::kAdd)
      .value("multiply", DeviceOperation::kMultiply)
      .value("divide", DeviceOperation::kDivide)
      .value("multiply_add", DeviceOperation::kMultiplyAdd)
      .value("clamp", DeviceOperation::kClamp)
      .value("select", DeviceOperation::kSelect);
  nb::class_<internal::Router>(module, "Router").def_ro("next", &internal::Router::next);
  nb::class_<DeviceStore>(module, "DeviceStore")
      .def(
          "__init__",
          [](DeviceStore* self, nb::object device, std::uint64_t budget_bytes) {
            new (self) DeviceStore(std::make_shared<PythonDevice>(std::move(device)), budget_bytes);
          },
          "device"_a, "budget_bytes"_a)
      .def_static(
          "on_cuda",
          [](nb::object memory, int index, std::uint64_t budget_bytes) {
            return DeviceStore(std::make_shared<TorchCudaDevice>(std::move(memory), index), budget_bytes);
          },
          "memory"_a, "index"_a, "budget_bytes"_a)
      .def("add", &DeviceStore::add, "weight"_a, WithoutGil())
      .def(
          "load_resident", [](DeviceStore& store, int threads) { store.load_resident(on(threads)); }, "threads"_a,
          WithoutGil())
      .def("multiply", &multiply_on_device, "weight"_a, "view"_a, "dtype"_a, "threads"_a, "launch"_a, WithoutGil())
      .def(
          "guess_experts",
          [](DeviceStore& store, const Weight& router, const std::vector<float>& scores,
             const std::vector<float>& next_scores,
             int threads) { internal::guess_experts(store, router, scores, next_scores, on(threads)); },
          "router"_a, "scores"_a, "next_scores"_a, "threads"_a, WithoutGil())
      .def("choose_experts", &choose_experts, "weight"_a, "experts"_a, "threads"_a, WithoutGil())
      .def(
          "settle",
          [](DeviceStore& store, const Weight& weight, DType dtype, int threads) {
            internal::settle(store, weight, dtype, on(threads));
          },
          "weight"_a, "dtype"_a, "threads"_a, WithoutGil())
      .def("resident_room", &internal::resident_room)
      .def("set_favoured", &internal::set_favoured, "host"_a, "is_favoured"_a, WithoutGil())
      .def("with_resident", &with_resident, "weight"_a, "dtype"_a, "launch"_a)
      .def("with_leases", &with_device_leases, "requests"_a, "threads"_a, "launch"_a)
      .def("stats", &DeviceStore::stats, WithoutGil());
}

}  // namespace headrace::binding
