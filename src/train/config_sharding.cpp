// The configuration's "zero_optimization".
#include <algorithm>

#include "headrace/text.h"
#include "train/config_parts.h"

namespace headrace {
namespace {

using Json = ConfigSection::Json;

// Larger buckets are no faster between CPUs, and each is memory that sharding does not divide.
constexpr std::int64_t kLargestBucket = 1 << 23;
constexpr double kUsualDeviceBucket = 5e7;
constexpr double kUsualLiveValues = 1e9;
// Scripts write numbers such as 1e20 for no limit.
constexpr double kMostValues = 1e15;

// `on_host` is the value of the deprecated key that stood for the section.
OffloadTarget read_target(ConfigSection& section, bool usually_on_disk, bool on_host,
                          const OffloadArguments& arguments) {
  const std::string device = section.text("device", usually_on_disk ? "nvme" : "none");
  if (device != "none" && device != "cpu" && device != "nvme")
    section.refuse("device", "is wrong. Use 'nvme', 'cpu' or 'none'");
  const std::string folder = section.text("nvme_path");
  section.skip(
      "buffer_count buffer_size cpuadam_cores_perc fast_init max_in_cpu pipeline pipeline_read "
      "pipeline_write ratio super_offload");
  section.finish();
  return {device == "nvme"                                        ? OffloadTarget::kDisk
          : device == "cpu" || on_host || arguments.limits_device ? OffloadTarget::kHost
                                                                  : OffloadTarget::kDevice,
          arguments.offload_dir.empty() ? std::filesystem::path(folder) : arguments.offload_dir};
}

void read_offload(ConfigSection& zero, const OffloadArguments& arguments, ScriptConfig& config) {
  config.budget = zero.size("budget");
  if (!arguments.budget.empty()) {
    parse_size(arguments.budget, 0);
    config.budget = arguments.budget;
  }
  const auto stage = zero.count("stage", 0, 3);
  const bool has_budget = !config.budget.empty();
  zero.alias("cpu_offload_params", "cpu_offload_param");
  ConfigSection parameters = zero.section("offload_param");
  ConfigSection optimizer = zero.section("offload_optimizer");
  const bool usually_pins = zero.flag("cpu_offload_use_pin_memory", true);
  const bool parameters_pin = parameters.flag("pin_memory", usually_pins);
  const bool optimizer_pins = optimizer.flag("pin_memory", usually_pins);
  config.offload_parameters =
      read_target(parameters, has_budget && stage.value_or(3) == 3, zero.flag("cpu_offload_param"), arguments);
  config.offload_optimizer = read_target(optimizer, has_budget, zero.flag("cpu_offload"), arguments);
  config.pins_memory = config.offload_optimizer.place == OffloadTarget::kDevice ? parameters_pin : optimizer_pins;
  const bool streams = config.offload_parameters.place == OffloadTarget::kDisk || arguments.limits_device;
  config.stage = static_cast<int>(stage.value_or(streams ? 3 : 0));
  if (streams && config.stage < 3)
    zero.refuse("stage", "must be 3 for parameters to stream. Set it, or offload the optimizer alone");
}

void read_buckets(ConfigSection& zero, ScriptConfig& config) {
  const auto whole = [](double values) { return static_cast<std::int64_t>(std::min(values, kMostValues)); };
  const std::int64_t prefetch = whole(zero.number("stage3_prefetch_bucket_size").value_or(kUsualDeviceBucket));
  config.live_values = whole(zero.number("stage3_max_live_parameters").value_or(kUsualLiveValues));
  config.device_reduce_bucket = zero.count("reduce_bucket_size").value_or(whole(kUsualDeviceBucket));
  // A rank holds two buckets ahead.
  config.device_gather_bucket = std::min(prefetch, config.live_values / 2);
  config.reduce_bucket = std::min(config.device_reduce_bucket, kLargestBucket);
  config.gather_bucket = std::min({prefetch, config.live_values, kLargestBucket});
}

ConfigSection take_section(ConfigSection& root) {
  const std::string key = "zero_optimization";
  const Json value = root.rest().value(key, Json());
  if (!value.is_boolean()) return root.section(key);
  // The oldest form is a switch for stage 1.
  root.take(key);
  return root.section(key).with({{"stage", value == true ? 1 : 0}});
}

}  // namespace

void read_sharding(ConfigSection& root, const OffloadArguments& arguments, ScriptConfig& config) {
  ConfigSection zero = take_section(root);
  for (const std::string name :
       {"allgather_sequential", "gather_16bit_weights_on_model_save", "max_live_parameters", "max_reuse_distance",
        "model_persistence_threshold", "module_granularity_threshold", "param_persistence_threshold",
        "prefetch_bucket_size", "use_all_reduce_for_fetch_params"}) {
    zero.alias(name, "stage3_" + name);
  }
  read_offload(zero, arguments, config);
  read_buckets(zero, config);
  // What stays whole is outside the budget, and a store keeps small weights first anyway.
  const bool streams = config.offload_parameters.place == OffloadTarget::kDisk;
  config.persistence_threshold = zero.count("stage3_param_persistence_threshold").value_or(streams ? 0 : 100'000);
  zero.skip(
      "allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients "
      "elastic_checkpoint enable_sanity_checks ignore_unused_parameters leaf_module legacy_stage1 "
      "load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear mics_hierarchical_params_gather "
      "mics_shard_size overlap_comm override_module_apply parameter_alignment pipeline_loading_checkpoint "
      "reduce_scatter reflow retain_gpu_grad_partition_until_step round_robin_gradients "
      "save_muon_momentum_buffer_in_memory stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save "
      "stage3_gather_fp16_weights_on_model_save stage3_max_reuse_distance stage3_model_persistence_threshold "
      "stage3_module_granularity_threshold stage3_use_all_reduce_for_fetch_params sub_group_size "
      "use_multi_rank_bucket_allreduce zero_hpz_partition_size");
  zero.require_off("zero_quantized_gradients zero_quantized_nontrainable_weights zero_quantized_weights");
  // These two have no "enabled": being there switches them on.
  for (const char* key : {"zenflow", "zeropp_loco_param"}) {
    const Json value = zero.rest().value(key, Json());
    if (value.is_object() && !value.contains("enabled")) zero.refuse_unsupported(key);
    zero.require_off(key);
  }
  zero.finish();
}

std::uint64_t live_parameter_bytes(const ScriptConfig& config, std::uint64_t largest_parameter_bytes) {
  // An operation may need two parameters whole, beside the ring through which they come.
  const std::uint64_t least = std::max<std::uint64_t>(3 * largest_parameter_bytes, 1 << 20);
  return std::max(static_cast<std::uint64_t>(config.live_values) * element_bytes(config.dtype), least);
}

}  // namespace headrace
