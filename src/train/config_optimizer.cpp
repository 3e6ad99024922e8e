// The configuration's "optimizer" and "scheduler".
#include "base/ascii.h"
#include "train/config_parts.h"

namespace headrace {
namespace {

using Json = ConfigSection::Json;

// The "params" as JSON for a class of PyTorch's. Each "auto" is left out, so that the class takes its own default.
std::string keywords_of(const ConfigSection& params) {
  Json keywords = Json::object();
  for (const auto& item : params.rest().items()) {
    if (item.value() != "auto") keywords[item.key()] = item.value();
  }
  return keywords.dump();
}

// Returns the type, which is empty if the section is to be ignored, as DeepSpeed ignores one without a type.
std::string read_type(ConfigSection& section) {
  const bool has_params = section.has("params");
  std::string type = section.text("type");
  if (type.empty() && has_params) section.warn("type", "is missing, so the section has no effect. Give one");
  return type;
}

void read_betas(ConfigSection& params, AdamSettings& adam) {
  const Json betas = params.take("betas");
  if (betas.is_null()) return;
  const auto is_beta = [](const Json& beta) { return beta.is_number() && beta >= 0 && beta < 1; };
  if (!betas.is_array() || betas.size() != 2 || !is_beta(betas[0]) || !is_beta(betas[1])) {
    params.refuse("betas", "is wrong. Give two numbers from 0 to below 1");
  }
  adam.beta1 = betas[0];
  adam.beta2 = betas[1];
}

void read_adam(ConfigSection params, bool is_adamw, TrainingConfig& config) {
  AdamSettings adam;
  const bool is_torchs = params.flag("torch_adam");
  adam.decoupled_decay = params.flag("adam_w_mode", true) || is_adamw;
  // With "torch_adam" DeepSpeed builds torch.optim.AdamW, which decays by default.
  if (is_torchs && adam.decoupled_decay && !params.has("weight_decay")) adam.weight_decay = 0.01;
  adam.decoupled_decay |= params.flag("decoupled_weight_decay");
  adam.learning_rate = params.number("lr").value_or(adam.learning_rate);
  adam.epsilon = params.number("eps").value_or(adam.epsilon);
  adam.weight_decay = params.number("weight_decay").value_or(adam.weight_decay);
  read_betas(params, adam);
  const bool amsgrad = is_torchs && params.flag("amsgrad"), maximize = is_torchs && params.flag("maximize");
  if (amsgrad || maximize) {
    config.torch_optimizer = adam.decoupled_decay ? "AdamW" : "Adam";
    config.torch_optimizer_params = Json{{"lr", adam.learning_rate}, {"betas", {adam.beta1, adam.beta2}},
                                         {"eps", adam.epsilon},      {"weight_decay", adam.weight_decay},
                                         {"amsgrad", amsgrad},       {"maximize", maximize}}
                                        .dump();
  } else {
    adam.bias_correction = params.flag("bias_correction", true);
    config.adam = adam;
  }
  // The state is as wide as the master weights, which are float32, whatever "fp32_optimizer_states" says.
  params.skip("capturable foreach fp32_optimizer_states fused set_grad_none");
  params.require_off("amsgrad differentiable max_grad_norm maximize");
  params.finish();
}

Schedule read_warmup(ConfigSection& params, Schedule::Kind kind, const TrainingConfig& config) {
  Schedule schedule{kind};
  if (kind == Schedule::Kind::kWarmupCosine) {
    schedule.warmup_least_ratio = params.number("warmup_min_ratio").value_or(schedule.warmup_least_ratio);
    schedule.cosine_least_ratio = params.number("cos_min_ratio").value_or(schedule.cosine_least_ratio);
  } else {
    if (kind == Schedule::Kind::kWarmupDecay && !params.has("warmup_max_lr")) {
      schedule.peak_rate = 1e-3;
      if (!config.adam || config.adam->learning_rate != schedule.peak_rate) {
        params.warn("warmup_max_lr",
                    "is missing, so WarmupDecayLR peaks at 0.001, as DeepSpeed's does. For the optimizer's own rate, "
                    "set it to \"auto\"");
      }
    }
    schedule.least_rate = params.number("warmup_min_lr").value_or(schedule.least_rate);
    schedule.peak_rate = params.number("warmup_max_lr").value_or(schedule.peak_rate);
  }
  schedule.warmup_steps = params.count("warmup_num_steps").value_or(schedule.warmup_steps);
  schedule.total_steps = params.count("total_num_steps", 1).value_or(0);
  if (kind != Schedule::Kind::kWarmup && schedule.total_steps == 0) {
    params.refuse("total_num_steps",
                  "has no default. Give the number of updates, or for \"auto\" pass args with max_steps, or with "
                  "num_train_epochs beside training_data");
  }
  const std::string shape = params.text("warmup_type", "log");
  if (shape != "log" && shape != "linear") {
    params.warn("warmup_type", "is neither 'log' nor 'linear', and counts as 'log', as in DeepSpeed. Correct it");
  }
  schedule.is_linear = shape == "linear";
  return schedule;
}

Schedule read_range_test(ConfigSection& params) {
  Schedule schedule{Schedule::Kind::kRangeTest};
  Schedule::RangeTest& test = schedule.range_test;
  schedule.least_rate = params.number("lr_range_test_min_lr").value_or(1e-3);
  test.interval = params.count("lr_range_test_step_size", 1).value_or(test.interval);
  test.growth = params.number("lr_range_test_step_rate").value_or(test.growth);
  test.is_staircase = params.flag("lr_range_test_staircase");
  return schedule;
}

Schedule read_one_cycle(ConfigSection& params) {
  const auto required_rate = [&](const char* key) {
    const auto rate = params.number(key);
    if (!rate) params.refuse(key, "has no default. Give a learning rate");
    return *rate;
  };
  Schedule schedule{Schedule::Kind::kOneCycle};
  schedule.least_rate = required_rate("cycle_min_lr");
  schedule.peak_rate = required_rate("cycle_max_lr");
  Schedule::Cycle& cycle = schedule.cycle;
  cycle.rising_steps = params.number("cycle_first_step_size", 1).value_or(cycle.rising_steps);
  cycle.falling_steps = params.number("cycle_second_step_size").value_or(cycle.rising_steps);
  cycle.rising_stairs = params.number("cycle_first_stair_count").value_or(0);
  cycle.falling_stairs = params.number("cycle_second_stair_count").value_or(cycle.rising_stairs);
  cycle.decay_interval = params.number("decay_step_size").value_or(0);
  cycle.rate_decay = params.number("decay_lr_rate").value_or(0);
  cycle.sets_betas = params.flag("cycle_momentum", true);
  cycle.least_momentum = params.number("cycle_min_mom", 0, 1).value_or(cycle.least_momentum);
  cycle.peak_momentum = params.number("cycle_max_mom", 0, 1).value_or(cycle.peak_momentum);
  cycle.momentum_growth = params.number("decay_mom_rate", -1).value_or(0);
  return schedule;
}

Schedule read_schedule(ConfigSection params, Schedule::Kind kind, const TrainingConfig& config) {
  const Schedule schedule = kind == Schedule::Kind::kRangeTest  ? read_range_test(params)
                            : kind == Schedule::Kind::kOneCycle ? read_one_cycle(params)
                                                                : read_warmup(params, kind, config);
  params.finish();
  return schedule;
}

// A list gives each parameter group a value of its own. Without lists the result is empty.
std::vector<ConfigSection> split_by_group(const ConfigSection& params) {
  std::vector<Json> groups;
  for (const auto& item : params.rest().items()) {
    if (!item.value().is_array()) continue;
    if (groups.empty()) groups.resize(item.value().size());
    if (groups.empty() || groups.size() != item.value().size()) {
      params.refuse(item.key(), "is a list of the wrong length. Give one value for each parameter group");
    }
    for (std::size_t group = 0; group < groups.size(); ++group) groups[group][item.key()] = item.value()[group];
  }
  std::vector<ConfigSection> sections;
  sections.reserve(groups.size());
  for (Json& group : groups) {
    for (const auto& item : params.rest().items()) {
      if (!item.value().is_array()) group[item.key()] = item.value();
    }
    sections.push_back(params.with(std::move(group)));
  }
  return sections;
}

}  // namespace

void read_optimizer(ConfigSection optimizer, TrainingConfig& config) {
  const std::string type = read_type(optimizer);
  const ConfigSection params = optimizer.section("params");
  optimizer.skip("legacy_fusion");
  optimizer.finish_leniently();
  if (lower_case(type) == "adam" || lower_case(type) == "adamw") {
    read_adam(params, lower_case(type) == "adamw", config);
  } else if (!type.empty()) {
    config.torch_optimizer = type;
    config.torch_optimizer_params = keywords_of(params);
  }
}

std::map<std::string, Schedule::Kind> schedule_kinds() {
  using enum Schedule::Kind;
  return {{"WarmupLR", kWarmup},
          {"WarmupDecayLR", kWarmupDecay},
          {"WarmupCosineLR", kWarmupCosine},
          {"LRRangeTest", kRangeTest},
          {"OneCycle", kOneCycle}};
}

void read_scheduler(ConfigSection scheduler, ScriptConfig& config) {
  const std::map<std::string, Schedule::Kind> kinds = schedule_kinds();
  const std::string type = read_type(scheduler);
  ConfigSection params = scheduler.section("params");
  scheduler.finish_leniently();
  const auto kind = kinds.find(type);
  if (kind == kinds.end()) {
    config.torch_scheduler = type;
    config.torch_scheduler_params = keywords_of(params);
    return;
  }
  config.last_iteration = params.count("last_batch_iteration", -1).value_or(-1);
  for (const ConfigSection& group : split_by_group(params)) {
    config.group_schedules.push_back(read_schedule(group, kind->second, config));
  }
  config.schedule =
      config.group_schedules.empty() ? read_schedule(params, kind->second, config) : config.group_schedules.front();
}

}  // namespace headrace
