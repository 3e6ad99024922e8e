// internal/arrangement.h, internal/rearranging.h and internal/stored_weight.h.
#include "headrace/internal/rearranging.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "headrace/internal/stored_weight.h"

namespace headrace::binding {

using namespace nb::literals;
using internal::ArrangedSource;
using internal::Arrangement;
using Parts = std::vector<Arrangement>;

void bind_rearranging(nb::module_& module) {
  nb::class_<Arrangement>(module, "Arrangement")
      .def_static("of_source", &Arrangement::of_source, "number"_a, "shape"_a)
      .def_static("zeros", &Arrangement::zeros, "shape"_a)
      .def_static(
          "concatenate", [](const Parts& parts, std::size_t dim) { return Arrangement::concatenate(parts, dim); },
          "parts"_a, "dim"_a)
      .def_static(
          "stack", [](const Parts& parts, std::size_t dim) { return Arrangement::stack(parts, dim); }, "parts"_a,
          "dim"_a)
      .def(
          "index_select",
          [](const Arrangement& self, std::size_t dim, const Shape& indices) {
            return self.index_select(dim, indices);
          },
          "dim"_a, "indices"_a)
      .def("contiguous", &Arrangement::contiguous)
      .def("viewed", &Arrangement::viewed, "view"_a)
      .def_prop_ro("shape", [](const Arrangement& self) { return self.view().sizes; });
  nb::class_<ArrangedSource>(module, "ArrangedSource")
      .def(nb::init<Shape, StorageFormat, std::vector<Extent>, std::optional<Weight>>(), "shape"_a, "format"_a,
           "extents"_a, "weight"_a.none());
  nb::class_<StoredWeight>(module, "StoredWeight")
      .def(nb::init<std::string, Shape, StorageFormat, std::vector<StoredRows>, DType, std::optional<View>>(), "name"_a,
           "shape"_a, "format"_a, "parts"_a, "dtype"_a, "view"_a.none())
      .def_ro("name", &StoredWeight::name)
      .def_ro("shape", &StoredWeight::shape)
      .def_ro("format", &StoredWeight::format, nb::rv_policy::copy)
      .def_ro("parts", &StoredWeight::parts, nb::rv_policy::copy)
      .def_ro("dtype", &StoredWeight::dtype)
      .def_prop_ro("shown_shape", &StoredWeight::shown_shape)
      .def_prop_ro(
          "shown_strides",
          [](const StoredWeight& weight) { return weight.view ? std::optional(weight.view->strides) : std::nullopt; })
      .def("shown_values", &shown_values, "store"_a.none());
  module.def("extents_in_place", &internal::extents_in_place, "arrangement"_a, "sources"_a);
  module.def("stored_in_place", &internal::stored_in_place, "arrangement"_a, "sources"_a);
  module.def("rearranged", &internal::rearranged, "arrangement"_a, "sources"_a, "dtype"_a, "store"_a.none());
}

}  // namespace headrace::binding
