// internal/cell.h and internal/edit_lock.h.
#include "headrace/internal/cell.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"

namespace headrace::binding {

void bind_cell(nb::module_& module) {
  using namespace nb::literals;
  using internal::Cell;

  nb::class_<Cell>(module, "Cell")
      .def_static(
          "create",
          [](const WeightStore& store, const WeightLayout& layout, const std::optional<Weight>& weight,
             bool lost_scales) { return std::make_shared<Cell>(store, layout, Cell::Contents{weight, lost_scales}); },
          "store"_a, "layout"_a, "weight"_a.none(), "lost_scales"_a = false)
      .def_prop_ro("id", &Cell::id)
      .def_prop_ro("shape", &Cell::shape)
      .def_prop_ro("version", &Cell::version)
      .def_prop_ro("lost_scales", [](const Cell& cell) { return cell.contents().lost_scales; })
      .def("versioned_weight",
           [](const Cell& cell) {
             const Cell::Contents contents = cell.contents();
             return std::tuple(contents.version, contents.weight);
           })
      .def("fork", &Cell::fork)
      .def(
          "successor",
          [](const Cell& cell, const Shape& shape, const Buffer& values, DType dtype, int threads) {
            return cell.successor(shape, bytes_of(values), dtype, on(threads));
          },
          "shape"_a, "values"_a, "dtype"_a, "threads"_a, WithoutGil())
      .def(
          "edit",
          [](Cell& cell, std::int64_t first, std::int64_t end, DType dtype, const nb::callable& change, int threads) {
            const auto call = [&](std::int64_t from, std::span<std::byte> values) {
              const nb::gil_scoped_acquire gil;
              change(from, memory_view(values.data(), values.size()));
            };
            cell.edit(first, end, dtype, call, on(threads));
          },
          "first"_a, "end"_a, "dtype"_a, "change"_a, "threads"_a, WithoutGil())
      .def(
          "write",
          [](Cell& cell, std::int64_t first, const Buffer& values, DType dtype, std::optional<Cell::Version> made_from,
             int threads) { cell.write(first, bytes_of(values), dtype, made_from, on(threads)); },
          "first"_a, "values"_a, "dtype"_a, "made_from"_a.none(), "threads"_a, WithoutGil())
      .def(
          "write_entries",
          [](Cell& cell, const std::vector<std::int64_t>& entries, const Buffer& values, DType dtype,
             Cell::Version made_from,
             int threads) { cell.write_entries(entries, bytes_of(values), dtype, made_from, on(threads)); },
          "entries"_a, "values"_a, "dtype"_a, "made_from"_a, "threads"_a, WithoutGil())
      .def(
          "replace", [](Cell& cell, const std::optional<Weight>& weight) { cell.replace(weight, on(1)); },
          "weight"_a.none(), WithoutGil())
      .def("check_version", &Cell::check_version, "version"_a);

  // It takes a callback because a KeyboardInterrupt can keep a context manager from leaving.
  module.def(
      "with_edit_lock",
      [](const std::vector<internal::CellId>& cells, const nb::callable& run) {
        std::optional<internal::EditLock> lock;
        {
          const nb::gil_scoped_release released;
          lock.emplace(cells, on(1));
        }
        return run();
      },
      "cells"_a, "run"_a);
}

}  // namespace headrace::binding
