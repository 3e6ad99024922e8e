// A checkpoint passes through a small store into the writer.
#include "stream/convert.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "checkpoint/companions.h"
#include "checkpoint/model_config.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/gguf.h"
#include "headrace/internal/original_checkpoint.h"
#include "headrace/internal/paths.h"
#include "headrace/internal/quantized_weights.h"
#include "headrace/internal/saved_format.h"
#include "headrace/weight_store.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kBudgetBytes = 64 * kMiB;
// Only its size counts, which sets those of the buffers that matrices are transposed in.
constexpr std::uint64_t kTransposingBytes = 128 * kMiB;

// Where both sides are plain, rows mean nothing, and a huge one must not set the budget.
WeightLayout layout_for_reading(const TensorInfo& tensor, StorageFormat target) {
  if (target == tensor.format) return {tensor.name, {static_cast<std::int64_t>(tensor.bytes)}, {DType::kU8}};
  if (!is_plain(target) || !is_plain(tensor.format)) return {tensor.name, tensor.shape, tensor.format};
  return {tensor.name, {element_count(tensor.shape)}, tensor.format};
}

}  // namespace

SaveResult save_converted(const ToConvert& source, const fs::path& folder, const ConvertOptions& options,
                          const SaveOptions& saving) {
  std::vector<TensorInfo> shown = source.tensors;
  for (const StoredWeight& weight : source.weights) {
    shown.push_back({weight.name, format_to_convert(weight, options.storage_dtype), weight.shown_shape()});
  }
  const std::vector<StorageFormat> formats = converted_formats(shown, options);

  WeightStore store({source.weights.empty() ? kBudgetBytes : kTransposingBytes, IoMode::kDirect});
  std::vector<OutgoingTensor> tensors;
  for (const TensorInfo& tensor : source.tensors) {
    const StorageFormat format = formats[tensors.size()];
    const Weight weight = store.add(layout_for_reading(tensor, format), {extent_of(tensor)});
    const StorageFormat wanted = format == tensor.format ? weight.layout().format : format;
    tensors.push_back({tensor.name, format, tensor.shape, [weight, wanted]() -> ByteWriter {
                         return [&weight, wanted](std::uint64_t offset, std::span<std::byte> destination) {
                           return weight.read_as(wanted, offset, destination, {threads_to_convert(wanted)});
                         };
                       }});
  }
  for (const StoredWeight& weight : source.weights) {
    StorageFormat format = formats[tensors.size()];
    if (format == StorageFormat{DType::kF32} && options.storage_dtype != DType::kF32) format = {source.wide_dtype};
    tensors.push_back({weight.name, format, weight.shown_shape(), [&weight, &store, format] {
                         return writer_of(shown_values(weight, &store), format, {threads_to_convert(format)});
                       }});
  }
  return save_checkpoint(folder, tensors, saving);
}

std::vector<StorageFormat> converted_formats(std::span<const TensorInfo> tensors, const ConvertOptions& options) {
  std::vector<StorageFormat> formats;
  for (const WeightLayout& layout : guess_layouts(tensors, options.storage_dtype, DType::kF32)) {
    const bool keep_wide = std::ranges::any_of(options.keep_wide, [&](const std::string& part) {
      return ("." + layout.name + ".").find("." + part + ".") != std::string::npos;
    });
    formats.push_back(keep_wide ? tensors[formats.size()].format : layout.format);
  }
  return formats;
}

SaveResult convert_checkpoint(const Checkpoint& source, const fs::path& folder, const ConvertOptions& options) {
  if (gguf_metadata(source) != nullptr) return convert_gguf(source, folder, options);
  // Without a new dtype every byte is copied, which is right for codes and scales too.
  const QuantizedWeights quantized = options.storage_dtype ? quantized_weights(source) : QuantizedWeights();
  if (options.storage_dtype) {
    refuse_quantization(find_quantization(source, other_tensors(source, quantized)), source.path().string());
  }
  SaveOptions saving{options.max_shard_bytes, options.variant};
  if (source.path().filename().string().starts_with(kDiffusersStem)) saving.stem = kDiffusersStem;
  saving.companions = companions_of(source, options);
  saving.progress = options.progress;
  const bool is_ordinary = quantized.weights.empty() && quantized.unneeded.empty();
  if (!is_ordinary) {
    std::erase_if(saving.companions, [](const auto& file) { return is_declaration_file(file.first); });
    saving.companions = undeclared(expand_home(folder), std::move(saving.companions), options.variant);
  }
  saving.metadata = source.metadata();
  saving.ties = source.ties();
  SaveResult result = is_ordinary ? save_converted({source.tensors()}, folder, options, saving)
                                  : save_dequantized(source, quantized, folder, options, saving);
  if (options.variant.empty() && (!is_ordinary || saving.companions.contains(kConfigName))) {
    remove_declaring_files(result.path.parent_path(), saving.companions);
  }
  return with_side_files(source, std::move(result));
}

}  // namespace headrace
