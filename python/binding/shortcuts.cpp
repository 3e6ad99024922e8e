// The functions that a model calls on its weights for every token, from `__torch_function__` to their result.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "device_calls.h"
#include "handle_kernels.h"

namespace headrace::binding {
namespace {

// A vector of this many values is no larger than the activations of one token, and is copied as freely.
constexpr std::int64_t kMostCopiedValues = 1 << 14;

// A function that asks PyTorch whether something wants to see operators, and its answer when nothing does.
using Probe = std::pair<nb::callable, nb::object>;

class Shortcuts {
 public:
  // The functions in `read_only` neither write to their arguments nor return views of them.
  Shortcuts(HandleKernels kernels, nb::handle torch, nb::set read_only, std::vector<Probe> probes)
      : kernels_(std::move(kernels)),
        on_device_(kernels_),
        linear_(torch.attr("nn").attr("functional").attr("linear")),
        addmm_(torch.attr("addmm")),
        grouped_mm_(torch.attr("_grouped_mm")),
        is_grad_enabled_(torch.attr("is_grad_enabled")),
        read_only_(std::move(read_only)),
        probes_(std::move(probes)) {}

  // What the dispatcher would have given for `func(*args, **kwargs)`, or None.
  nb::object call(nb::handle func, const nb::tuple& args, nb::handle kwargs) const {
    if (!read_only_.contains(func)) return nb::none();
    if (kwargs.is_none() || nb::len(kwargs) == 0) return run({func, args, nb::handle()});
    const auto keywords = nb::cast<nb::dict>(kwargs);
    if (keywords.contains("out")) return nb::none();
    return run({func, nb::tuple(args + nb::tuple(keywords.values())), nb::tuple(keywords.keys())});
  }

  // Whether autograd or anything else in PyTorch must see an operator with these arguments.
  bool is_watched(const nb::tuple& arguments) const {
    if (!std::ranges::all_of(probes_, [](const Probe& probe) { return probe.first().equal(probe.second); }))
      return true;
    if (is_grad_enabled_().ptr() == Py_False) return false;
    for (const nb::handle each : arguments) {
      const bool is_tensor = kernels_.tensors().is_ordinary(each) || kernels_.is_handle(each);
      if (is_tensor && nb::cast<bool>(each.attr(requires_grad_))) return true;
    }
    return false;
  }

 private:
  nb::object run(const Call& call) const {
    if (is_watched(call.arguments)) return nb::none();
    nb::object result = on_host(call);
    return result.is_none() ? on_device_.run(call) : result;
  }

  nb::object on_host(const Call& call) const {
    if (call.func.is(linear_)) return call.keywords ? nb::none() : linear(call.arguments);
    if (call.func.is(addmm_)) return call.keywords ? nb::none() : addmm(call.arguments);
    if (call.func.is(grouped_mm_)) return grouped_mm(call.arguments);
    return with_copies(call);
  }

  nb::object linear(const nb::tuple& args) const {
    if (args.size() < 2) return nb::none();
    return kernels_.multiply(args[0], args[1], args.size() > 2 ? args[2] : nb::handle(Py_None), true);
  }

  nb::object addmm(const nb::tuple& args) const {
    if (args.size() != 3) return nb::none();
    const std::optional<PlainTensor> x = kernels_.tensors().plain(args[1]);
    return x && x->shape.size() == 2 ? kernels_.multiply(args[1], args[2], args[0], false) : nb::none();
  }

  // The groups' ends are the only vector of integers among the arguments, whichever keywords come with them.
  nb::object grouped_mm(const nb::tuple& args) const {
    std::vector<nb::handle> given;
    for (const nb::handle each : args) {
      if (!each.is_none()) given.push_back(each);
    }
    return given.size() == 3 ? kernels_.multiply_groups(given[0], given[1], given[2]) : nb::none();
  }

  // Makes the call with a copy in place of each handle. None unless those are small vectors and the rest are ordinary.
  nb::object with_copies(const Call& call) const {
    std::vector<nb::object> plain;
    plain.reserve(call.arguments.size());
    bool has_copy = false;
    for (const nb::handle argument : call.arguments) {
      nb::object each = nb::borrow(argument);
      if (!kernels_.tensors().is_ordinary(each) && !is_plain_value(each)) {
        const std::optional<HostView> vector = kernels_.view_of(each);
        if (!vector || element_count(vector->view.sizes) > kMostCopiedValues) return nb::none();
        each = kernels_.copy(*vector);
        if (each.is_none()) return each;
        has_copy = true;
      }
      plain.push_back(std::move(each));
    }
    return has_copy ? call.with(plain) : nb::none();
  }

  HandleKernels kernels_;
  DeviceCalls on_device_;
  nb::object linear_;
  nb::object addmm_;
  nb::object grouped_mm_;
  nb::object is_grad_enabled_;
  nb::object requires_grad_ = interned("requires_grad");
  nb::set read_only_;
  std::vector<Probe> probes_;
};

}  // namespace

void bind_shortcuts(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Shortcuts>(module, "Shortcuts")
      .def(nb::init<HandleKernels, nb::handle, nb::set, std::vector<Probe>>(), "kernels"_a, "torch"_a, "read_only"_a,
           "probes"_a)
      .def("call", &Shortcuts::call, "func"_a, "args"_a, "kwargs"_a.none())
      .def("is_watched", &Shortcuts::is_watched, "arguments"_a);
}

}  // namespace headrace::binding
