// Reading the training configuration of a Python script, which has settings of its own beside it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/training_config.h"

namespace headrace {

// What the script passes to `initialize` besides the configuration.
struct TrainingScript {
  std::map<std::string, double> arguments;  // Those of `auto_argument_names()` that its `args` have. True is 1.
  std::optional<std::int64_t> samples;      // The length of its training data.
  // The script's own object replaces the configuration's section, which is then not read.
  bool has_optimizer = false;
  bool has_scheduler = false;
};

// With the schedules that only a PyTorch optimizer can follow, and the settings that matter only on an accelerator.
struct ScriptConfig : TrainingConfig {
  std::vector<Schedule> group_schedules;  // One for each parameter group, if the configuration gives lists.
  std::int64_t last_iteration = -1;       // The schedule goes on after this one.
  std::string torch_scheduler;            // The name of a class of PyTorch's, with its "params" as JSON.
  std::string torch_scheduler_params = "{}";

  bool pins_memory = true;       // Offloaded gradients and parameters pass through pinned memory.
  std::int64_t live_values = 0;  // How many values of offloaded parameters may be on the device.
  // These replace the two buckets for slices that rest on an accelerator, and have no cap.
  std::int64_t device_gather_bucket = 0;
  std::int64_t device_reduce_bucket = 0;
};

// The attributes of `args` from which a value of "auto" may be filled.
std::vector<std::string> auto_argument_names();

// The schedules that the engine has, by their names in a configuration.
std::map<std::string, Schedule::Kind> schedule_kinds();

// Whether the text is JSON, in which comments are allowed.
bool is_json_config(std::string_view text);

// As parse_training_config, but "auto" is taken from the script's arguments where they have the value.
ScriptConfig parse_script_config(std::string_view json, int world_size, const OffloadArguments& arguments,
                                 const TrainingScript& script);

// The device's budget for offloaded parameters if none is given: `live_values`, or more if the largest parameter needs
// it.
std::uint64_t live_parameter_bytes(const ScriptConfig& config, std::uint64_t largest_parameter_bytes);

}  // namespace headrace
