// offload.h and internal/disk_parameter.h.
#include "headrace/offload.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "headrace/error.h"
#include "headrace/internal/disk_parameter.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

nb::object memory_of(const Slice& slice) {
  if (!slice.memory) return nb::none();
  const nb::capsule owner(new Slice(slice), [](void* held) noexcept { delete static_cast<Slice*>(held); });
  return memory_view(slice.memory.get(), slice.size_bytes(), owner);
}

void add_gradient(SliceState& state, const std::vector<Buffer>& buffers, int threads) {
  std::vector<SharedValues> parts;
  for (const Buffer& part : buffers) {
    if (part.nbytes() != state.values().size_bytes())
      throw ArgumentError("A gradient has the wrong size. Check its shape.");
    parts.push_back({bytes_of(part).data(), std::make_shared<Buffer>(part)});
  }
  const nb::gil_scoped_release released;
  state.add_gradient(parts, threads);
}

void bind_disk_parameter(nb::module_& module) {
  module.def("has_room_for_training", &has_room_for_training, "store"_a, "trained_bytes"_a,
             "device_budget_bytes"_a.none());
  module.def("open_disk_beside", &open_disk_beside, "store"_a, WithoutGil());
  nb::enum_<DiskParameter::Part>(module, "Part")
      .value("values", DiskParameter::kValues)
      .value("gradient", DiskParameter::kGradient)
      .value("first_moments", DiskParameter::kFirstMoments)
      .value("second_moments", DiskParameter::kSecondMoments);
  nb::class_<DiskParameter>(module, "DiskParameter")
      .def(nb::init<const Offload&, DType, std::int64_t>(), "offload"_a, "dtype"_a, "size"_a)
      .def("claim", &DiskParameter::claim, "part"_a, WithoutGil())
      .def("set", &DiskParameter::set, "part"_a, "source"_a, WithoutGil())
      .def(
          "read",
          [](DiskParameter& parameter, DiskParameter::Part part, std::int64_t first, const Buffer& destination) {
            parameter.read(part, first, {static_cast<std::byte*>(destination.data()), destination.nbytes()});
          },
          "part"_a, "first"_a, "destination"_a, WithoutGil())
      .def("extent", &DiskParameter::extent, "part"_a, WithoutGil())
      .def("note_use", &DiskParameter::note_use)
      .def("clear_gradient", &DiskParameter::clear_gradient)
      .def(
          "add_gradient",
          [](DiskParameter& parameter, const Buffer& gradient) {
            if (gradient.nbytes() != parameter.size_bytes()) {
              throw ArgumentError("A gradient differs from its parameter in size or dtype. Check its hooks.");
            }
            SharedValues values{bytes_of(gradient).data(), std::make_shared<Buffer>(gradient)};
            const nb::gil_scoped_release released;
            parameter.add_gradient(std::move(values));
          },
          "gradient"_a)
      .def("scale_gradient", &DiskParameter::scale_gradient, "factor"_a)
      .def("gradient_norm", &DiskParameter::gradient_norm, WithoutGil())
      .def("step", &DiskParameter::step, "settings"_a, "step"_a, "gradient_factor"_a, "has_moments"_a, WithoutGil())
      .def("settle", &DiskParameter::settle, WithoutGil())
      .def("flush", &DiskParameter::flush, WithoutGil());
}

}  // namespace

void bind_offload(nb::module_& module) {
  nb::class_<Slice>(module, "Slice")
      .def_ro("dtype", &Slice::dtype)
      .def_ro("size", &Slice::size)
      .def("memory", &memory_of)
      .def("extent", &Slice::extent);
  nb::class_<SliceSize>(module, "SliceSize").def(nb::init<DType, std::int64_t, bool, bool>());

  nb::class_<Offload>(module, "Offload")
      .def_prop_ro("store", &Offload::store, nb::rv_policy::copy)
      .def("stats_beside_store", &Offload::stats_beside_store)
      .def("settle", &Offload::settle, WithoutGil())
      .def("clear_failure", &Offload::clear_failure, WithoutGil());

  constexpr auto kCopy = nb::rv_policy::copy;
  nb::class_<SliceState>(module, "SliceState")
      .def(nb::init<const SliceSize&, const std::optional<Offload>&>(), "size"_a, "offload"_a.none())
      .def_prop_ro("values", &SliceState::values, kCopy)
      .def_prop_ro("master", &SliceState::master, kCopy)
      .def_prop_ro("gradient", &SliceState::gradient, kCopy)
      .def_prop_ro("first_moments", &SliceState::first_moments, kCopy)
      .def_prop_ro("second_moments", &SliceState::second_moments, kCopy)
      .def_prop_ro("has_own_master", &SliceState::has_own_master)
      .def_prop_ro("has_gradient", &SliceState::has_gradient)
      .def_rw("steps", &SliceState::steps)
      .def("set", &SliceState::set, "source"_a, "first"_a, "threads"_a, WithoutGil())
      .def("set_moments", &SliceState::set_moments, "first"_a, "second"_a, "threads"_a, WithoutGil())
      .def("edit", &SliceState::edit, "source"_a, "first"_a, "threads"_a, WithoutGil())
      .def("follow_edits", &SliceState::follow_edits, "threads"_a, WithoutGil())
      .def("follow_master", &SliceState::follow_master, "threads"_a, WithoutGil())
      .def("add_gradient", &add_gradient, "parts"_a, "threads"_a)
      .def("set_gradient", &SliceState::set_gradient, "source"_a, "factor"_a, "threads"_a, WithoutGil())
      .def("gradient_squares", &SliceState::gradient_squares, WithoutGil())
      .def("discard_gradient", &SliceState::discard_gradient);
  module.def(
      "adam_steps",
      [](const std::vector<std::pair<SliceState*, AdamSettings>>& slices, float factor, int threads) {
        adam_steps(slices, factor, threads);
      },
      "slices"_a, "gradient_factor"_a, "threads"_a, WithoutGil());
  bind_disk_parameter(module);
}

}  // namespace headrace::binding
