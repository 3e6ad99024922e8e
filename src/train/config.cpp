#include "base/ascii.h"
#include "headrace/training_config.h"
#include "train/config_section.h"

namespace headrace {
namespace {

using Json = ConfigSection::Json;

// Larger buckets are no faster between CPUs, and each is memory that sharding does not divide.
constexpr std::int64_t kLargestBucket = 1 << 23;

Json parse_json(std::string_view text) {
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > 32) throw ArgumentError("The configuration nests more than 32 levels deep. Correct it.");
    return true;
  };
  try {
    Json json = Json::parse(text, limit_depth, true, true);
    if (json.is_object()) return json;
  } catch (const Json::exception& error) {
    throw ArgumentError(fmt::format("The configuration is not valid JSON ({}). Correct it.", printable(error.what())));
  }
  throw ArgumentError("The configuration is not a JSON object. Correct it.");
}

void read_batch_sizes(ConfigSection& root, int world_size, TrainingConfig& config) {
  constexpr double kMost = 1e6;
  const auto total = root.count("train_batch_size", 1, 1e12);
  const auto micro = root.count("train_micro_batch_size_per_gpu", 1, kMost);
  const auto steps = root.count("gradient_accumulation_steps", 1, kMost);
  config.accumulation_steps = steps.value_or(total && micro ? *total / *micro / world_size : 1);
  config.micro_batch = micro.value_or(total ? *total / config.accumulation_steps / world_size : 1);
  if (total && *total != config.micro_batch * config.accumulation_steps * world_size) {
    root.refuse("train_batch_size", fmt::format("is {}, which is not train_micro_batch_size_per_gpu ({}) times "
                                                "gradient_accumulation_steps ({}) times {} ranks. Change one of them",
                                                *total, config.micro_batch, config.accumulation_steps, world_size));
  }
}

void read_precision(ConfigSection& root, TrainingConfig& config) {
  for (const char* name : {"bf16", "bfloat16"}) {
    ConfigSection bf16 = root.section(name);
    if (bf16.flag("enabled")) config.dtype = DType::kBF16;
    config.loss_scaler.skips_overflows |= bf16.flag("check_grad_overflow");
    bf16.finish("immediate_grad_update", "bf16_master_weights_and_grads bf16_optimizer_states");
  }
  ConfigSection fp16 = root.section("fp16");
  if (!fp16.flag("enabled")) return;
  if (config.dtype == DType::kBF16) fp16.refuse("enabled", "and 'bf16.enabled' are both true. Choose one");
  config.dtype = DType::kF16;
  config.casts_inputs = fp16.flag("auto_cast");
  const double fixed = fp16.number("loss_scale").value_or(0);
  const double initial = std::exp2(fp16.number("initial_scale_power", 0, 64).value_or(16));
  config.loss_scaler = {fixed > 0 ? fixed : initial,
                        fixed == 0,
                        true,
                        fp16.number("min_loss_scale").value_or(1),
                        fp16.count("loss_scale_window", 1).value_or(1000),
                        static_cast<int>(fp16.count("hysteresis", 0, 1e6).value_or(2))};
  fp16.finish("", "consecutive_hysteresis fp16_master_weights_and_grads");
}

OffloadTarget read_target(ConfigSection section, bool usually_on_disk, const OffloadArguments& arguments) {
  const std::string device = section.text("device", usually_on_disk ? "nvme" : "none");
  if (device != "none" && device != "cpu" && device != "nvme")
    section.refuse("device", "is wrong. Use 'nvme', 'cpu' or 'none'");
  const std::string folder = section.text("nvme_path");
  section.finish(
      "pin_memory buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write fast_init ratio");
  return {device == "nvme"                             ? OffloadTarget::kDisk
          : device == "cpu" || arguments.limits_device ? OffloadTarget::kHost
                                                       : OffloadTarget::kDevice,
          arguments.offload_dir.empty() ? std::filesystem::path(folder) : arguments.offload_dir};
}

void read_offload(ConfigSection& zero, const OffloadArguments& arguments, TrainingConfig& config) {
  config.budget = zero.size("budget");
  if (!arguments.budget.empty()) {
    parse_size(arguments.budget, 0);
    config.budget = arguments.budget;
  }
  const auto stage = zero.count("stage", 0, 3);
  const bool has_budget = !config.budget.empty();
  config.offload_parameters =
      read_target(zero.section("offload_param"), has_budget && stage.value_or(3) == 3, arguments);
  config.offload_optimizer = read_target(zero.section("offload_optimizer"), has_budget, arguments);
  if (zero.take("cpu_offload") == true && config.offload_optimizer.place == OffloadTarget::kDevice) {
    config.offload_optimizer.place = OffloadTarget::kHost;
  }
  const bool streams = config.offload_parameters.place == OffloadTarget::kDisk || arguments.limits_device;
  config.stage = static_cast<int>(stage.value_or(streams ? 3 : 0));
  if (streams && config.stage < 3)
    zero.refuse("stage", "must be 3 for parameters to stream. Set it, or offload the optimizer alone");
}

void read_sharding(ConfigSection zero, const OffloadArguments& arguments, TrainingConfig& config) {
  read_offload(zero, arguments, config);
  config.reduce_bucket = std::min(zero.count("reduce_bucket_size").value_or(kLargestBucket), kLargestBucket);
  const auto prefetch = zero.number("stage3_prefetch_bucket_size").value_or(kLargestBucket);
  const auto live = zero.number("stage3_max_live_parameters").value_or(kLargestBucket);
  config.gather_bucket = static_cast<std::int64_t>(std::min({prefetch, live, double{kLargestBucket}}));
  // What stays whole is outside the budget, and a store keeps small weights first anyway.
  const bool streams = config.offload_parameters.place == OffloadTarget::kDisk;
  config.persistence_threshold = zero.count("stage3_param_persistence_threshold").value_or(streams ? 0 : 100'000);
  zero.finish(
      "allgather_bucket_size allgather_partitions contiguous_gradients cpu_offload_param cpu_offload_params "
      "cpu_offload_use_pin_memory elastic_checkpoint gather_16bit_weights_on_model_save ignore_unused_parameters "
      "leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear "
      "mics_hierarchical_params_gather mics_shard_size overlap_comm override_module_apply pipeline_loading_checkpoint "
      "reduce_scatter round_robin_gradients stage3_gather_16bit_weights_on_model_save "
      "stage3_gather_fp16_weights_on_model_save stage3_max_reuse_distance stage3_model_persistence_threshold "
      "stage3_module_granularity_threshold stage3_use_all_reduce_for_fetch_params sub_group_size "
      "use_multi_rank_bucket_allreduce zero_hpz_partition_size",
      "zenflow zero_quantized_gradients zero_quantized_nontrainable_weights zero_quantized_weights zeropp_loco_param");
}

void read_optimizer(ConfigSection optimizer, TrainingConfig& config) {
  if (optimizer.is_empty()) return;
  const std::string type = optimizer.text("type");
  if (type.empty()) optimizer.refuse("type", "is missing. Give one, such as 'AdamW'");
  ConfigSection params = optimizer.section("params");
  optimizer.finish("legacy_fusion");
  if (lower_case(type) != "adam" && lower_case(type) != "adamw") {
    config.torch_optimizer = type;
    config.torch_optimizer_params = params.dump();
    return;
  }
  AdamSettings& adam = config.adam.emplace();
  adam.learning_rate = params.number("lr").value_or(adam.learning_rate);
  adam.epsilon = params.number("eps").value_or(adam.epsilon);
  adam.weight_decay = params.number("weight_decay").value_or(adam.weight_decay);
  adam.decoupled_decay = params.flag("adam_w_mode", true) || lower_case(type) == "adamw";
  adam.bias_correction = params.flag("bias_correction", true);
  if (const Json betas = params.take("betas"); !betas.is_null()) {
    const auto is_beta = [](const Json& beta) { return beta.is_number() && beta >= 0 && beta < 1; };
    if (!betas.is_array() || betas.size() != 2 || !is_beta(betas[0]) || !is_beta(betas[1])) {
      params.refuse("betas", "is wrong. Give two numbers from 0 to below 1");
    }
    adam.beta1 = betas[0];
    adam.beta2 = betas[1];
  }
  params.finish("torch_adam fused foreach", "amsgrad maximize max_grad_norm");
}

void read_schedule(ConfigSection scheduler, TrainingConfig& config) {
  if (scheduler.is_empty()) return;
  const std::string type = scheduler.text("type");
  ConfigSection params = scheduler.section("params");
  scheduler.finish("");
  Schedule& schedule = config.schedule.emplace();
  if (type != "WarmupLR" && type != "WarmupDecayLR" && type != "WarmupCosineLR") {
    scheduler.refuse("type", "is not supported. Use WarmupLR, WarmupDecayLR or WarmupCosineLR, or pass lr_scheduler");
  }
  if (type == "WarmupCosineLR") {
    schedule.kind = Schedule::Kind::kWarmupCosine;
    schedule.warmup_least_ratio = params.number("warmup_min_ratio").value_or(schedule.warmup_least_ratio);
    schedule.cosine_least_ratio = params.number("cos_min_ratio").value_or(schedule.cosine_least_ratio);
  } else {
    schedule.kind = type == "WarmupLR" ? Schedule::Kind::kWarmup : Schedule::Kind::kWarmupDecay;
    schedule.least_rate = params.number("warmup_min_lr").value_or(schedule.least_rate);
    schedule.peak_rate = params.number("warmup_max_lr").value_or(schedule.peak_rate);
  }
  schedule.warmup_steps = params.count("warmup_num_steps").value_or(schedule.warmup_steps);
  schedule.total_steps = params.count("total_num_steps", 1).value_or(0);
  if (schedule.kind != Schedule::Kind::kWarmup && schedule.total_steps == 0) {
    params.refuse("total_num_steps", "has no default. Give the number of updates");
  }
  const std::string shape = params.text("warmup_type", "log");
  if (shape != "log" && shape != "linear") params.refuse("warmup_type", "is wrong. Use 'log' or 'linear'");
  schedule.is_linear = shape == "linear";
  if (params.count("last_batch_iteration", -1).value_or(-1) != -1) {
    params.refuse("last_batch_iteration", "is not supported. Resume with load_checkpoint");
  }
  params.finish("");
}

}  // namespace

TrainingConfig parse_training_config(std::string_view json, int world_size, const OffloadArguments& arguments) {
  if (world_size < 1) throw ArgumentError("A job needs at least one rank. Check WORLD_SIZE.");
  ConfigSection root(parse_json(json), "");
  TrainingConfig config;
  read_batch_sizes(root, world_size, config);
  config.gradient_clipping = root.number("gradient_clipping").value_or(config.gradient_clipping);
  config.drops_last_batch = root.flag("dataloader_drop_last");
  read_precision(root, config);
  read_sharding(root.section("zero_optimization"), arguments, config);
  read_optimizer(root.section("optimizer"), config);
  read_schedule(root.section("scheduler"), config);
  // Gradients are summed in float32 whatever the keys on their type say, which is never less exact.
  root.finish(
      "activation_checkpointing aio checkpoint comet comms_logger communication_data_type compile csv_monitor "
      "data_types "
      "disable_allgather dump_state flops_profiler gradient_predivide_factor graph_harvesting memory_breakdown "
      "prescale_gradients sparse_gradients steps_per_print tensorboard timers wall_clock_breakdown wandb "
      "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
      "amp autotuning compression_training curriculum_learning data_efficiency eigenvalue elasticity hybrid_engine "
      "nebula pipeline progressive_layer_drop quantize_training sequence_parallel_size sparse_attention "
      "tensor_parallel torch_autocast weight_quantization");
  return config;
}

}  // namespace headrace
