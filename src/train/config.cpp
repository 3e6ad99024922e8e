// The top level of the training configuration.
#include <fmt/format.h>

#include <cmath>

#include "base/ascii.h"
#include "base/unicode.h"
#include "headrace/error.h"
#include "headrace/text.h"
#include "train/config_parts.h"

namespace headrace {
namespace {

using Json = ConfigSection::Json;

Json parse_json(std::string_view text) {
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > 32) throw ArgumentError("The configuration nests more than 32 levels deep. Correct it.");
    return true;
  };
  try {
    Json json = Json::parse(without_byte_order_mark(text), limit_depth, true, true);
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

// DeepSpeed clips only to a positive limit, and an infinite one clips nothing.
void read_clipping(ConfigSection& root, TrainingConfig& config) {
  const std::string key = "gradient_clipping";
  const Json value = root.rest().value(key, Json());
  const double limit = ConfigSection::as_number(value).value_or(1);
  if (value == false || limit < 0 || std::isinf(limit)) {
    root.skip(key);
    config.gradient_clipping = 0;
  } else {
    config.gradient_clipping = root.number(key).value_or(config.gradient_clipping);
  }
}

void read_bf16(ConfigSection bf16, TrainingConfig& config) {
  const bool is_enabled = bf16.flag("enabled");
  config.loss_scaler.skips_overflows = bf16.flag("check_grad_overflow", is_enabled);
  if (is_enabled) {
    config.dtype = DType::kBF16;
    bf16.require_off("bf16_master_weights_and_grads bf16_optimizer_states");
  }
  bf16.skip("bf16_master_weights_and_grads bf16_optimizer_states immediate_grad_update");
  bf16.finish();
}

void read_fp16(ConfigSection fp16, TrainingConfig& config) {
  if (!fp16.flag("enabled")) return;
  if (config.dtype == DType::kBF16) fp16.refuse("enabled", "and 'bf16.enabled' are both true. Choose one");
  config.dtype = DType::kF16;
  config.casts_inputs = fp16.flag("auto_cast");
  const double fixed = fp16.number("loss_scale").value_or(0);
  const double initial = std::exp2(fp16.number("initial_scale_power", -64, 64).value_or(16));
  config.loss_scaler = {.scale = fixed > 0 ? fixed : initial,
                        .is_dynamic = fixed == 0,
                        .skips_overflows = true,
                        .least_scale = fp16.number("min_loss_scale").value_or(1),
                        .window = fp16.count("loss_scale_window", fixed > 0 ? 0 : 1).value_or(1000),
                        .hysteresis = static_cast<int>(fp16.count("hysteresis", 0, 1e6).value_or(2)),
                        .counts_consecutive_overflows = fp16.flag("consecutive_hysteresis")};
  fp16.require_off("fp16_master_weights_and_grads");
  fp16.finish();
}

std::optional<DType> read_dtype(ConfigSection& section, const std::string& key) {
  std::string name = section.text(key);
  if (name.empty()) return std::nullopt;
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  if (name == "fp32" || name == "float32" || name == "float") return DType::kF32;
  if (name == "fp16" || name == "float16" || name == "half") return DType::kF16;
  if (name == "bf16" || name == "bfloat16") return DType::kBF16;
  section.refuse(key, "is wrong. Use 'fp32', 'bf16' or 'fp16'");
}

void read_data_types(ConfigSection types, TrainingConfig& config) {
  if (read_dtype(types, "param_dtype").value_or(config.dtype) != config.dtype) {
    types.refuse("param_dtype", "differs from what 'bf16.enabled' and 'fp16.enabled' say. Remove it");
  }
  config.buffer_dtype = read_dtype(types, "buffer_dtype");
  if (config.dtype != DType::kF32) types.require_off("keep_in_fp32_modules");
  // Gradients are summed in float32 whatever is asked for, which is never less exact.
  types.skip("grad_accum_dtype keep_in_fp32_modules");
  types.finish_leniently();
}

// What headrace cannot do is accepted as long as it is switched off, or makes no difference to this job.
void check_unsupported(ConfigSection& root, int world_size, const TrainingConfig& config) {
  root.require_off(
      "amp autotuning compression_training curriculum_learning data_efficiency deterministic_mode eigenvalue "
      "elasticity expert_parallel hifloat8 hybrid_engine low_precision nebula progressive_layer_drop quantization "
      "quantize_training torch_autocast");
  const auto is_disabled = [&](const char* key) {
    const Json value = root.rest().value(key, Json());
    const bool disabled = value == false || (value.is_object() && value.value("enabled", Json()) == false);
    if (disabled) root.skip(key);
    return disabled;
  };
  if (!is_disabled("sparse_attention") && !root.take("sparse_attention").empty()) {
    root.refuse_unsupported("sparse_attention");
  }
  if (!is_disabled("weight_quantization")) {
    ConfigSection quantization = root.section("weight_quantization");
    for (const char* key : {"post_init_quant", "quantized_initialization"}) {
      if (!quantization.take(key).empty()) quantization.refuse_unsupported(key);
    }
  }
  if (!is_disabled("tensor_parallel")) {
    ConfigSection parallel = root.section("tensor_parallel");
    if (parallel.count("autotp_size") > 1) parallel.refuse_unsupported("autotp_size");
  }
  if (!is_disabled("sequence_parallel_size") && root.count("sequence_parallel_size") > 1) {
    root.refuse_unsupported("sequence_parallel_size");
  }
  const std::string reduction = lower_case(root.text("gradient_allreduce_op", "mean"));
  if (reduction != "mean" && (reduction != "sum" || world_size > 1)) root.refuse_unsupported("gradient_allreduce_op");
  if (!root.flag("managed_gradient_accumulation", true) && config.accumulation_steps > 1) {
    root.refuse("managed_gradient_accumulation",
                "is false, which needs 'gradient_accumulation_steps' to be 1. Set that, and divide the loss yourself");
  }
}

}  // namespace

bool is_json_config(std::string_view text) { return Json::accept(text, true); }

ScriptConfig parse_script_config(std::string_view json, int world_size, const OffloadArguments& arguments,
                                 const TrainingScript& script) {
  if (world_size < 1) throw ArgumentError("A job needs at least one rank. Check WORLD_SIZE.");
  Json document = parse_json(json);
  if (script.has_optimizer) document.erase("optimizer");
  if (script.has_scheduler) document.erase("scheduler");
  ScriptConfig config;
  fill_auto(document, world_size, script, config.warnings);
  ConfigSection root(std::move(document), "", config.warnings);
  read_batch_sizes(root, world_size, config);
  read_clipping(root, config);
  config.drops_last_batch = root.flag("dataloader_drop_last");
  root.alias("bfloat16", "bf16");
  read_bf16(root.section("bf16"), config);
  read_fp16(root.section("fp16"), config);
  read_data_types(root.section("data_types"), config);
  read_sharding(root, arguments, config);
  read_optimizer(root.section("optimizer"), config);
  read_scheduler(root.section("scheduler"), config);
  check_unsupported(root, world_size, config);
  // "pipeline" and "activation_checkpointing" are read only by DeepSpeed's own modules, which headrace does not have.
  root.skip(
      "activation_checkpointing aio allgather_size checkpoint comet comms_logger communication_data_type compile "
      "csv_monitor data_parallel_size datastates_ckpt disable_allgather disable_python_gc dump_state flops_profiler "
      "gradient_predivide_factor graph_harvesting log_level memory_breakdown pipeline prescale_gradients "
      "seq_parallel_communication_data_type sparse_gradients steps_per_print tensorboard timers "
      "use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb zero_allow_untested_optimizer "
      "zero_force_ds_cpu_optimizer "
      // TRL adds these three under their whole paths, where DeepSpeed does not look either.
      "zero_optimization.reduce_bucket_size zero_optimization.stage3_param_persistence_threshold "
      "zero_optimization.stage3_prefetch_bucket_size");
  root.finish_leniently();
  return config;
}

TrainingConfig parse_training_config(std::string_view json, int world_size, const OffloadArguments& arguments) {
  ScriptConfig config = parse_script_config(json, world_size, arguments, {});
  if (!config.torch_scheduler.empty()) {
    throw ArgumentError(
        "The configuration's 'scheduler.type' is not supported in C++. Use WarmupLR, WarmupDecayLR, WarmupCosineLR, "
        "OneCycle or LRRangeTest.");
  }
  if (config.group_schedules.size() > 1) {
    throw ArgumentError(
        "The configuration's 'scheduler.params' have lists, but C++ has one parameter group. Give numbers.");
  }
  if (config.last_iteration != -1) {
    throw ArgumentError(
        "The configuration's 'scheduler.params.last_batch_iteration' is not supported in C++. Resume from a "
        "checkpoint.");
  }
  return std::move(static_cast<TrainingConfig&>(config));
}

}  // namespace headrace
