// device.h.
#include "headrace/device.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

// Calls the methods of the same names. A stream is passed as whether it is the copying one.
class PythonDevice final : public Device {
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
    call("start_widening", source.offset, StorageFormat(source.format), source.rows, source.columns, offset, dtype);
  }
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

void multiply(DeviceStore& store, const Weight& weight, const View& view, DType dtype, int threads,
              const nb::callable& launch) {
  store.multiply(weight, view, dtype, on(threads), [&](const DevicePart& part) {
    const nb::gil_scoped_acquire gil;
    launch(part.offset, part.rows, part.columns, part.row_stride, part.first, part.orientation == Orientation::kOutIn);
  });
}

nb::object with_leases(DeviceStore& store, const std::vector<Request>& wanted, int threads,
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
  nb::class_<DeviceStore>(module, "DeviceStore")
      .def(
          "__init__",
          [](DeviceStore* self, nb::object device, std::uint64_t budget_bytes) {
            new (self) DeviceStore(std::make_shared<PythonDevice>(std::move(device)), budget_bytes);
          },
          "device"_a, "budget_bytes"_a)
      .def("add", &DeviceStore::add, "weight"_a, WithoutGil())
      .def(
          "load_resident", [](DeviceStore& store, int threads) { store.load_resident(on(threads)); }, "threads"_a,
          WithoutGil())
      .def("multiply", &multiply, "weight"_a, "view"_a, "dtype"_a, "threads"_a, "launch"_a, WithoutGil())
      .def("with_leases", &with_leases, "requests"_a, "threads"_a, "launch"_a)
      .def("stats", &DeviceStore::stats, WithoutGil());
}

}  // namespace headrace::binding
