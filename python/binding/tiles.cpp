// internal/tiles.h.
#include "headrace/internal/tiles.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_tiles(nb::module_& module) {
  module.attr("LEAST_TILE_BYTES") = internal::kLeastTileBytes;
  module.def("tile_bytes", &internal::tile_bytes, "budget_bytes"_a);
  module.def(
      "tiles",
      [](const Shape& sizes, const std::vector<Shape>& strides, std::int64_t most_values) {
        return internal::tiles(sizes, strides, most_values);
      },
      "sizes"_a, "strides"_a, "most_values"_a);
  nb::class_<internal::ConvolutionBlock>(module, "ConvolutionBlock")
      .def_ro("weight", &internal::ConvolutionBlock::weight)
      .def_ro("inputs", &internal::ConvolutionBlock::inputs)
      .def_ro("outputs", &internal::ConvolutionBlock::outputs)
      .def_ro("groups", &internal::ConvolutionBlock::groups);
  module.def("convolution_blocks", &internal::convolution_blocks, "input"_a, "weight"_a, "is_transposed"_a, "groups"_a,
             "most_values"_a);
  module.def("output_sides_for_product", &internal::output_sides_for_product, "input"_a, "weight"_a, "stride"_a,
             "padding"_a, "dilation"_a);
  module.def("may_repeat_values", &internal::may_repeat_values, "view"_a);
  module.def("boxes_within", &internal::boxes_within, "view"_a, "first"_a, "end"_a);
  nb::class_<internal::ChosenRows>(module, "ChosenRows")
      .def_ro("rows", &internal::ChosenRows::rows)
      .def_ro("places", &internal::ChosenRows::places);
  module.def(
      "choose_rows",
      [](const Shape& table, const std::vector<std::int64_t>& numbers, bool wraps, std::int64_t tile_values,
         std::int64_t largest_operand_values) {
        return internal::choose_rows(table, numbers, wraps, tile_values, largest_operand_values);
      },
      "table"_a, "numbers"_a, "wraps"_a, "tile_values"_a, "largest_operand_values"_a);
  module.def(
      "describe_needs",
      [](std::string_view operator_name, const std::vector<internal::Need>& needs) {
        return internal::describe_needs(operator_name, needs);
      },
      "operator_name"_a, "needs"_a);
}

}  // namespace headrace::binding
