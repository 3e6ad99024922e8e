// optimizer.h, sharding.h and training_config.h.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "headrace/error.h"
#include "headrace/sharding.h"
#include "headrace/training_config.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;
using Units = std::vector<std::size_t>;

std::span<float> floats_of(const Buffer& buffer) {
  return {static_cast<float*>(buffer.data()), buffer.nbytes() / sizeof(float)};
}

void step(const Buffer& weights, const Buffer& gradients, const Buffer& first, const Buffer& second,
          const std::optional<Buffer>& narrow, DType dtype, const AdamSettings& settings, std::int64_t number,
          float factor, int threads) {
  if (narrow && narrow->nbytes() != floats_of(weights).size() * element_bytes(dtype)) {
    throw ArgumentError("The narrow copy of a slice has the wrong size. Check its shape.");
  }
  const nb::gil_scoped_release released;
  adam_step({floats_of(weights), floats_of(gradients), floats_of(first), floats_of(second),
             narrow ? narrow->data() : nullptr, dtype},
            settings, number, factor, threads);
}

void bind_optimizer(nb::module_& module) {
  nb::class_<AdamSettings>(module, "AdamSettings")
      .def(nb::init<double, double, double, double, double, bool, bool>())
      .def_ro("learning_rate", &AdamSettings::learning_rate)
      .def_ro("beta1", &AdamSettings::beta1)
      .def_ro("beta2", &AdamSettings::beta2)
      .def_ro("epsilon", &AdamSettings::epsilon)
      .def_ro("weight_decay", &AdamSettings::weight_decay)
      .def_ro("decoupled_decay", &AdamSettings::decoupled_decay)
      .def_ro("bias_correction", &AdamSettings::bias_correction);
  module.def("adam_step", &step, "weights"_a, "gradients"_a, "first_moments"_a, "second_moments"_a, "narrow"_a.none(),
             "narrow_dtype"_a, "settings"_a, "step"_a, "gradient_factor"_a, "threads"_a);
  module.def(
      "sum_of_squares", [](const Buffer& values, int threads) { return sum_of_squares(floats_of(values), threads); },
      "values"_a, "threads"_a);
  module.def("gradient_factor", &gradient_factor, "sum_of_squares"_a, "scale"_a, "clipping"_a);
  nb::class_<LossScaler>(module, "LossScaler")
      .def_rw("scale", &LossScaler::scale)
      .def_rw("good_steps", &LossScaler::good_steps)
      .def_rw("overflows", &LossScaler::overflows)
      .def_ro("is_dynamic", &LossScaler::is_dynamic)
      .def_ro("skips_overflows", &LossScaler::skips_overflows)
      .def("update", &LossScaler::update, "overflowed"_a);
  nb::class_<Schedule>(module, "Schedule").def("rate", &Schedule::rate, "iteration"_a, "optimizers_rate"_a);
}

void bind_config(nb::module_& module) {
  nb::class_<TrainingConfig>(module, "TrainingConfig")
      .def_ro("micro_batch", &TrainingConfig::micro_batch)
      .def_ro("accumulation_steps", &TrainingConfig::accumulation_steps)
      .def_ro("gradient_clipping", &TrainingConfig::gradient_clipping)
      .def_ro("dtype", &TrainingConfig::dtype)
      .def_ro("casts_inputs", &TrainingConfig::casts_inputs)
      .def_ro("loss_scaler", &TrainingConfig::loss_scaler, nb::rv_policy::copy)
      .def_ro("drops_last_batch", &TrainingConfig::drops_last_batch)
      .def_ro("stage", &TrainingConfig::stage)
      .def_ro("reduce_bucket", &TrainingConfig::reduce_bucket)
      .def_ro("gather_bucket", &TrainingConfig::gather_bucket)
      .def_ro("persistence_threshold", &TrainingConfig::persistence_threshold)
      .def_ro("adam", &TrainingConfig::adam)
      .def_ro("torch_optimizer", &TrainingConfig::torch_optimizer)
      .def_ro("torch_optimizer_params", &TrainingConfig::torch_optimizer_params)
      .def_ro("schedule", &TrainingConfig::schedule);
  module.def("parse_training_config", &parse_training_config, "json"_a, "world_size"_a);
}

void bind_sharding(nb::module_& module) {
  module.def("owned_range", &owned_range, "shape"_a, "rank"_a, "world_size"_a);
  nb::enum_<Waiting>(module, "Waiting")
      .value("nothing", Waiting::kNothing)
      .value("forward", Waiting::kForward)
      .value("backward", Waiting::kBackward)
      .value("collective", Waiting::kCollective)
      .value("exit", Waiting::kExit);
  nb::class_<Round::Exchange>(module, "Exchange")
      .def_ro("unit", &Round::Exchange::unit)
      .def_ro("ranks", &Round::Exchange::ranks);
  nb::class_<Round>(module, "Round")
      .def_ro("gathers", &Round::gathers)
      .def_ro("reductions", &Round::reductions)
      .def_ro("may_go_on", &Round::may_go_on);
  nb::class_<RoundProtocol>(module, "RoundProtocol")
      .def(nb::init<int, int>(), "rank"_a, "world_size"_a)
      .def("add_unit", &RoundProtocol::add_unit, "values"_a)
      .def("note_use", &RoundProtocol::note_use, "unit"_a)
      .def("expected_units", &RoundProtocol::expected_units, "most_values"_a)
      .def(
          "post",
          [](const RoundProtocol& protocol, Waiting waiting, const std::string& call, const Units& gathers,
             const Units& reductions) {
            const std::vector<std::byte> message = protocol.post(waiting, call, gathers, reductions);
            return nb::bytes(message.data(), message.size());
          },
          "waiting"_a, "call"_a, "gathers"_a, "reductions"_a)
      .def(
          "decide",
          [](const RoundProtocol& protocol, const Buffer& messages) { return protocol.decide(bytes_of(messages)); },
          "messages"_a);
  nb::class_<SharedMemory>(module, "SharedMemory")
      .def(nb::init<std::size_t>(), "bytes"_a)
      .def(nb::init<const std::string&, std::size_t>(), "address"_a, "bytes"_a)
      .def("address", &SharedMemory::address)
      .def("stop_offering", &SharedMemory::stop_offering)
      .def("memory", [](const SharedMemory& shared) {
        return memory_view(shared.bytes().data(), shared.bytes().size(), nb::find(shared));
      });
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_optimizer(module);
  bind_config(module);
  bind_sharding(module);
}

}  // namespace headrace::binding
