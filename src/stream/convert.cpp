// A checkpoint passes through a small store into the writer.
#include <algorithm>

#include "base/arithmetic.h"
#include "checkpoint/companions.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/gguf.h"
#include "headrace/internal/quantization.h"
#include "headrace/internal/saved_format.h"
#include "headrace/weight_store.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kBudgetBytes = 64 * kMiB;

// Where both sides are plain, rows mean nothing, and a huge one must not set the budget.
WeightLayout layout_for_reading(const TensorInfo& tensor, StorageFormat target) {
  if (target == tensor.format) return {tensor.name, {static_cast<std::int64_t>(tensor.bytes)}, {DType::kU8}};
  if (!is_plain(target) || !is_plain(tensor.format)) return {tensor.name, tensor.shape, tensor.format};
  return {tensor.name, {element_count(tensor.shape)}, tensor.format};
}

SaveResult rewrite(const Checkpoint& source, const fs::path& folder, const ConvertOptions& options,
                   SaveOptions saving) {
  WeightStore store({kBudgetBytes, IoMode::kDirect});
  std::vector<OutgoingTensor> tensors;
  const std::vector<StorageFormat> formats = converted_formats(source.tensors(), options);
  for (const TensorInfo& tensor : source.tensors()) {
    const StorageFormat format = formats[tensors.size()];
    const Weight weight = store.add(layout_for_reading(tensor, format), {extent_of(tensor)});
    const StorageFormat wanted = format == tensor.format ? weight.layout().format : format;
    tensors.push_back({tensor.name, format, tensor.shape, [weight, wanted]() -> ByteWriter {
                         return [&weight, wanted](std::uint64_t offset, std::span<std::byte> destination) {
                           return weight.read_as(wanted, offset, destination, {threads_to_convert(wanted)});
                         };
                       }});
  }
  saving.metadata = source.metadata();
  saving.ties = source.ties();
  return save_checkpoint(folder, tensors, saving);
}

}  // namespace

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
  if (options.storage_dtype) refuse_quantization(find_quantization(source), source.path().string());
  SaveOptions saving{options.max_shard_bytes, options.variant};
  if (source.path().filename().string().starts_with(kDiffusersStem)) saving.stem = kDiffusersStem;
  saving.companions = companions_of(source, options);
  saving.progress = options.progress;
  return with_side_files(source, rewrite(source, folder, options, std::move(saving)));
}

}  // namespace headrace
