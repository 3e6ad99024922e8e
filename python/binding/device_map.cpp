// device_map.h.
#include "headrace/device_map.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_device_map(nb::module_& module) {
  nb::enum_<TreeNode::Kind>(module, "NodeKind")
      .value("module", TreeNode::Kind::kModule)
      .value("parameter", TreeNode::Kind::kParameter)
      .value("buffer", TreeNode::Kind::kBuffer);
  nb::class_<TreeNode>(module, "TreeNode")
      .def(nb::init<std::string, TreeNode::Kind, std::size_t, std::string, std::uint64_t, double>(), "name"_a, "kind"_a,
           "parent"_a, "class_name"_a, "identity"_a, "bytes"_a);
  nb::class_<ModuleTree::Device>(module, "PlannedDevice")
      .def(nb::init<std::optional<double>, bool, bool>(), "budget_bytes"_a.none(), "is_accelerator"_a,
           "runs_offloaded_layers"_a);
  nb::class_<ModuleTree::Placement>(module, "Placement")
      .def_ro("entries", &ModuleTree::Placement::entries)
      .def_ro("left_empty", &ModuleTree::Placement::left_empty)
      .def_ro("stranded_buffer_bytes", &ModuleTree::Placement::stranded_buffer_bytes);
  nb::class_<ModuleTree>(module, "ModuleTree")
      .def(nb::init<std::vector<TreeNode>, std::set<std::string>>(), "nodes"_a, "no_split_classes"_a)
      .def("sizes", &ModuleTree::sizes)
      .def("tied_parameters", &ModuleTree::tied_parameters)
      .def("balance", &ModuleTree::balance, "budgets"_a, "spare_first"_a)
      .def("place", &ModuleTree::place, "devices"_a, "fall_back"_a);
  module.def("collapse_device_map", &collapse_device_map, "entries"_a);
}

}  // namespace headrace::binding
