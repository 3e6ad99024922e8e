// The parts of reading a training configuration. Each throws ArgumentError.
#pragma once

#include "headrace/internal/training_script.h"
#include "train/config_section.h"

namespace headrace {

// Replaces each "auto" for which the script has a value, and warns of the others that bear on the result.
void fill_auto(ConfigSection::Json& root, int world_size, const TrainingScript& script,
               std::vector<std::string>& warnings);

void read_sharding(ConfigSection& root, const OffloadArguments& arguments, ScriptConfig& config);
void read_optimizer(ConfigSection optimizer, TrainingConfig& config);
// The optimizer must have been read already.
void read_scheduler(ConfigSection scheduler, ScriptConfig& config);

}  // namespace headrace
