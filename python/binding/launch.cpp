// launch.h and internal/joining.h.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <csignal>

#include "binding.h"
#include "convert.h"
#include "headrace/internal/joining.h"
#include "headrace/internal/local_rank.h"
#include "headrace/internal/messages.h"

namespace headrace::binding {

using namespace nb::literals;

namespace {

// Changes only which Python function a signal leads to. `signal.signal` also replaces the process's own action, and so
// would drop a native handler that stands before Python's, such as faulthandler's, and the flag that restarts calls.
void replace_python_handler(int number, const nb::object& handler) {
  struct sigaction action = {};
  ::sigaction(number, nullptr, &action);
  nb::module_::import_("_signal").attr("signal")(number, handler);
  ::sigaction(number, &action, nullptr);
}

}  // namespace

void bind_launch(nb::module_& module) {
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def_ro("rank", &Rendezvous::rank)
      .def_ro("world_size", &Rendezvous::world_size)
      .def_ro("address", &Rendezvous::address)
      .def_ro("port", &Rendezvous::port)
      .def_ro("is_loopback", &Rendezvous::is_loopback)
      .def_ro("serves", &Rendezvous::serves)
      .def_ro("prefix", &Rendezvous::prefix)
      .def_ro("interface", &Rendezvous::interface)
      .def_ro("missing_variables", &Rendezvous::missing_variables);
  module.def("find_rendezvous", &find_rendezvous, "usual_port"_a = 29500);
  module.def("local_rank", &internal::local_rank);
  module.def("find_rendezvous_without_mpi", &find_rendezvous_without_mpi, "usual_port"_a);
  nb::class_<RendezvousStore>(module, "RendezvousStore")
      .def(nb::init<decltype(RendezvousStore::add), decltype(RendezvousStore::set), decltype(RendezvousStore::get)>(),
           "add"_a, "set"_a, "get"_a);
  module.def("agree_on_prefix", &agree_on_prefix, "place"_a, "store"_a, "timeout_seconds"_a, WithoutGil());
  module.def("describe_failure_to_join", &describe_failure_to_join, "place"_a, "cause"_a);
  module.def("replace_python_handler", &replace_python_handler, "number"_a, "handler"_a);
}

}  // namespace headrace::binding
