// What the JSON files decide by themselves, and conversion.
#include "headrace/checkpoint_reader.h"
#include "support/raw_tensors.h"

namespace headrace::testing {
namespace {

using enum DType;

TEST(QuantizedDeclarations, WhatWouldBeMisreadIsRefusedByNameWithoutTheShards) {
  const auto scheme = [](const std::string& weights) {
    return R"("compressed-tensors", "config_groups": {"a": {"weights": {)" + weights + "}}}";
  };
  const std::pair<std::string, std::string> refused[] = {
      {R"("hqq")", "'hqq'"},
      {R"("gptq", "checkpoint_format": "marlin")", "'marlin'"},
      {R"("gptq", "is_marlin_format": true)", "'is_marlin_format'"},
      {R"("gptq", "bits": 5)", "'bits' is '5'"},
      {R"("gptq", "dynamic": {"a": {"bits": 6}})", "'bits' is '6'"},
      {R"("gptq", "group_size": 0)", "'group_size'"},
      {R"("gptq", "rotation": "hadamard")", "'hadamard'"},
      {R"("awq", "version": "gemv")", "'gemv'"},
      {R"("awq", "zero_point": false)", "'zero_point'"},
      {R"("fp8", "weight_block_size": [128])", "'weight_block_size'"},
      {R"("fp8", "activation_scheme": "smooth")", "'smooth'"},
      {R"("modelopt", "quant_algo": "W4A16_AWQ")", "'W4A16_AWQ'"},
      {R"("modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}})",
       "'NVFP4_SVD'"},
      {R"("compressed-tensors", "format": "marlin-24")", "'marlin-24'"},
      {R"("compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"})", "'sparse-24-bitmask'"},
      {R"("compressed-tensors", "transform_config": {"config_groups": {}})", "'transform_config'"},
      {scheme(R"("num_bits": 1)"), "'num_bits'"},
      {scheme(R"("num_bits": 6, "type": "float")"), "'num_bits'"},
      {scheme(R"("strategy": "token")"), "'token'"}};
  const ScratchFolder folder;
  const auto check = [&](const std::string& settings) {
    folder.write("config.json", R"({"quantization_config": {"quant_method": )" + settings + "}}");
    check_quantization(folder.path(), "owner/name");
  };
  for (const auto& each : refused) {
    EXPECT_TRUE(throws<CheckpointError>([&] { check(each.first); }, {"owner/name is quantized as", each.second}));
  }
  for (const std::string read :
       {R"("gptq")", R"("fp8")", R"("mxfp4")", R"("bitsandbytes")", R"("awq")",
        R"("compressed-tensors", "sparsity_config": {"format": "dense"}, "transform_config": {})"}) {
    EXPECT_NO_THROW(check(read)) << read;
  }
  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"a.qweight": "x", "a.scales": "x", "act.scales": "x"}})");
  EXPECT_TRUE(throws<CheckpointError>([&] { check(R"("awq")"); }, {"'act.scales'"}));
}

TEST(QuantizedDeclarations, GptqsOwnFileSuppliesWhatTheConfigurationLacks) {
  const ScratchFolder folder;
  folder.write("config.json", R"({"quantization_config": {"quant_method": "gptq", "bits": 4}})");
  folder.write("quantize_config.json", R"({"bits": 8, "checkpoint_format": "gptq_v2"})");
  EXPECT_EQ(declared_in_folder(folder.path()).value_or(Quantization{}).settings,
            R"({"bits":4,"checkpoint_format":"gptq_v2","quant_method":"gptq"})");
}

TEST(QuantizedDeclarations, OnlyDeclarationsLeaveAConfiguration) {
  EXPECT_EQ(without_quantization(
                R"({"quantization_config": {"a": "}"}, "z": Infinity, "t": {"b": [1], "quantization": {"bits": 4}}})"),
            R"({ "z": Infinity, "t": {"b": [1]}})");
  EXPECT_EQ(without_quantization(R"({"quantization_bit": 4,"compression_config": {"bits": 4}})"), "{}");
  for (const char* kept : {R"({"codec": {"quantization_config": {"codebooks": 8}}, "a": "quantization_bit"})",
                           R"({"quantization_bit": 4)", ""}) {
    EXPECT_EQ(without_quantization(kept), kept);
  }
}

TEST(QuantizedConversion, AStorageDtypeGivesAnOrdinaryCheckpoint) {
  const ScratchFolder source, copy, ordinary;
  Tensors tensors;
  tensors.fill("a.qweight", kI32, {4, 8}, 0x99)
      .fill("a.qzeros", kI32, {1, 1}, 0x77)
      .set("a.scales", kF32, {1, 8}, one_more);
  tensors.fill("a.bias", kF16, {8}).fill("k_scale", kF32, {});
  std::vector<OutgoingTensor> outgoing;
  for (const auto& [name, tensor] : tensors.by_name) {
    const Weight weight = standalone_weight(tensor.shape, tensor.format, {tensor.extent});
    outgoing.push_back(
        {name, tensor.format, tensor.shape, [weight] { return writer_of(weight, weight.layout().format); }});
  }
  save_checkpoint(source.path(), outgoing);
  source.write("config.json", R"({"dtype": "float16", "quantization_config": {"quant_method": "gptq"}})");
  source.write("quantize_config.json", R"({"bits": 4})");
  const Checkpoint quantized = Checkpoint::open(source.path());

  EXPECT_EQ(quantized_weights(Checkpoint::open(convert_checkpoint(quantized, copy.path()).path)).weights.size(), 1U);

  const Checkpoint converted = Checkpoint::open(convert_checkpoint(quantized, ordinary.path(), {kBF16}).path);
  EXPECT_FALSE(declared_for(converted));
  EXPECT_EQ(local_file_system().open(ordinary.path() / "config.json")->read_all(), R"({"dtype": "bfloat16"})");
  ASSERT_EQ(converted.tensors().size(), 2U);
  const TensorInfo* const weight = converted.find("a.weight");
  ASSERT_TRUE(weight != nullptr && weight->format.dtype == kBF16 && weight->shape == (Shape{8, 32}));
  std::vector<float> values(256);
  read_tensors(std::vector<TensorRead>{{weight, kF32, std::as_writable_bytes(std::span(values))}});
  for (std::int64_t at = 0; at < std::ssize(values); ++at) ASSERT_EQ(values[at], one_more(at / 32));

  convert_checkpoint(quantized, ordinary.path(), {.storage_dtype = kF8E4M3, .keep_wide = {"a"}});
  EXPECT_EQ(Checkpoint::open(ordinary.path()).find("a.weight")->format.dtype, kF16);
}

}  // namespace
}  // namespace headrace::testing
