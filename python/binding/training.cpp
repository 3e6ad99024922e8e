// optimizer.h, training_config.h and internal/training_script.h.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "headrace/internal/training_script.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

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
  nb::class_<Schedule>(module, "Schedule")
      .def("rate", &Schedule::rate, "iteration"_a, "optimizers_rate"_a)
      .def("betas", &Schedule::betas, "iteration"_a);
}

void bind_config(nb::module_& module) {
  nb::enum_<OffloadTarget::Place>(module, "Place")
      .value("device", OffloadTarget::kDevice)
      .value("host", OffloadTarget::kHost)
      .value("disk", OffloadTarget::kDisk);
  nb::class_<TrainingConfig>(module, "TrainingConfig")
      .def_ro("micro_batch", &TrainingConfig::micro_batch)
      .def_ro("accumulation_steps", &TrainingConfig::accumulation_steps)
      .def_ro("dtype", &TrainingConfig::dtype)
      .def_ro("casts_inputs", &TrainingConfig::casts_inputs)
      .def_ro("drops_last_batch", &TrainingConfig::drops_last_batch)
      .def_ro("stage", &TrainingConfig::stage)
      .def_ro("adam", &TrainingConfig::adam)
      .def_ro("torch_optimizer", &TrainingConfig::torch_optimizer)
      .def_ro("torch_optimizer_params", &TrainingConfig::torch_optimizer_params)
      .def_ro("schedule", &TrainingConfig::schedule)
      .def_prop_ro("parameters_place", [](const TrainingConfig& config) { return config.offload_parameters.place; })
      .def_prop_ro("optimizer_place", [](const TrainingConfig& config) { return config.offload_optimizer.place; })
      .def_prop_ro("buffer_dtype",
                   [](const TrainingConfig& config) { return config.buffer_dtype.value_or(config.dtype); })
      .def_ro("gradient_clipping", &TrainingConfig::gradient_clipping)
      .def_ro("warnings", &TrainingConfig::warnings)
      .def_rw("budget", &TrainingConfig::budget);
}

void bind_script(nb::module_& module) {
  nb::class_<TrainingScript>(module, "TrainingScript")
      .def(nb::init<std::map<std::string, double>, std::optional<std::int64_t>, bool, bool>(), "arguments"_a,
           "samples"_a.none(), "has_optimizer"_a, "has_scheduler"_a);
  nb::class_<ScriptConfig, TrainingConfig>(module, "ScriptConfig")
      .def_ro("group_schedules", &ScriptConfig::group_schedules)
      .def_ro("last_iteration", &ScriptConfig::last_iteration)
      .def_ro("torch_scheduler", &ScriptConfig::torch_scheduler)
      .def_ro("torch_scheduler_params", &ScriptConfig::torch_scheduler_params)
      .def_ro("device_gather_bucket", &ScriptConfig::device_gather_bucket)
      .def_ro("device_reduce_bucket", &ScriptConfig::device_reduce_bucket)
      .def_ro("pins_memory", &ScriptConfig::pins_memory);
  module.def("live_parameter_bytes", &live_parameter_bytes, "config"_a, "largest_parameter_bytes"_a);
  module.def("auto_argument_names", &auto_argument_names);
  module.def("schedule_names", [] {
    std::vector<std::string> names;
    for (const auto& [name, kind] : schedule_kinds()) names.push_back(name);
    return names;
  });
  module.def("is_json_config", &is_json_config, "text"_a);
  module.def(
      "parse_script_config",
      [](std::string_view json, int world_size, const std::string& budget,
         const std::optional<std::filesystem::path>& offload_dir, bool limits_device, const TrainingScript& script) {
        return parse_script_config(json, world_size, {budget, offload_dir.value_or(""), limits_device}, script);
      },
      "json"_a, "world_size"_a, "budget"_a, "offload_dir"_a.none(), "limits_device"_a, "script"_a);
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_optimizer(module);
  bind_config(module);
  bind_script(module);
}

}  // namespace headrace::binding
