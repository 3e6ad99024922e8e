// launch.h.
#include "headrace/launch.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "binding.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_launch(nb::module_& module) {
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def_ro("rank", &Rendezvous::rank)
      .def_ro("world_size", &Rendezvous::world_size)
      .def_ro("address", &Rendezvous::address)
      .def_ro("port", &Rendezvous::port)
      .def_ro("is_loopback", &Rendezvous::is_loopback)
      .def_ro("serves", &Rendezvous::serves)
      .def_ro("prefix", &Rendezvous::prefix)
      .def_ro("interface", &Rendezvous::interface);
  module.def("find_rendezvous", &find_rendezvous, "usual_port"_a = 29500);
  module.def("describe_failure_to_join", &describe_failure_to_join, "place"_a, "cause"_a);
}

}  // namespace headrace::binding
