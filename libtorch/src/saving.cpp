// `save` and `save_state_dict`.
#include <algorithm>

#include "cell.h"
#include "convert.h"
#include "gloo.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/internal/original_checkpoint.h"
#include "headrace/internal/paths.h"
#include "headrace/internal/progress_bar.h"
#include "headrace/internal/quantizing.h"
#include "headrace/internal/saved_format.h"
#include "headrace/libtorch/checkpoints.h"
#include "headrace/steps.h"
#include "headrace/text.h"
#include "model.h"
#include "original.h"

namespace headrace::libtorch {
namespace {

TensorToSave tensor_to_save(const Member& member) {
  const at::Tensor& tensor = member.tensor;
  check_has_values(member.name(), tensor);
  TensorToSave described{.shown_dtype = engine_dtype(tensor.scalar_type()),
                         .shape = member.described.shape,
                         .sensitivity = sensitivity_of(member.described),
                         .name = member.name()};
  if (cell_of(tensor) == nullptr) return described;
  if (is_whole(tensor)) described.stored = cell_of(tensor)->format();
  described.is_from_gguf = cell_of(tensor)->format().codec != nullptr && rests_in_gguf_file(cell_of(tensor)->weight());
  described.rests_in_file = described.stored && !cell_of(tensor)->is_edited();
  described.was_widened = cell_of(tensor)->lost_scales();
  return described;
}

// `original` is the dtype that quantized weights had before.
void write_values(const std::vector<Member>& members, const std::filesystem::path& folder, SaveOptions saving,
                  std::optional<DType> storage_dtype, std::optional<DType> original) {
  std::vector<TensorToSave> to_save(members.size());
  std::ranges::transform(members, to_save.begin(), tensor_to_save);
  const std::vector<StorageFormat> formats =
      original ? formats_in_original_dtype(to_save, storage_dtype, *original) : saved_formats(to_save, storage_dtype);
  ProgressBar bar("Quantizing");
  if (quantizes(storage_dtype)) saving.progress = bar.callback();
  std::vector<OutgoingTensor> tensors;
  std::map<std::string, DType> dtypes;
  for (std::size_t index = 0; index < members.size(); ++index) {
    const Member& member = members[index];
    const ModelTensor& described = member.described;
    const StorageFormat format = formats[index];
    tensors.push_back({member.name(), format, described.shape, [tensor = member.tensor, format] {
                         return writer_of(current_weight(tensor), format, {threads_to_convert(format)});
                       }});
    dtypes[member.name()] = format.dtype;
    for (std::size_t i = 1; i < described.names.size(); ++i) saving.ties[described.names[i]] = member.name();
  }
  for (const auto& [name, count] : save_checkpoint(folder, tensors, saving).clamped)
    warn_of_clamping(name, count, dtypes.at(name));
}

void write(const std::vector<Member>& members, const std::filesystem::path& path, const WriteOptions& options,
           const Original* original) {
  const Plainly plainly;
  const std::filesystem::path folder = expand_home(path);
  const std::optional<DType> storage_dtype = storage_argument(options.storage_dtype);
  SaveOptions saving{parse_size(options.max_shard_size.text), options.variant};
  if (original == nullptr) return write_values(members, folder, saving, storage_dtype, std::nullopt);
  if (!storage_dtype && original->describes(members)) {
    saving.companions = original->declaring_files;
    save_as_it_is(original->tensors->checkpoint(), folder, saving);
  } else {
    saving.companions = undeclared(folder, {}, options.variant);
    write_values(members, folder, saving, storage_dtype, original->dtype);
  }
  if (options.variant.empty()) remove_declaring_files(folder, saving.companions);
}

}  // namespace

void save(const torch::nn::Module& model, const std::filesystem::path& folder, const WriteOptions& options) {
  const std::vector<Member> members = members_of(model);
  if (std::none_of(members.begin(), members.end(), [](const Member& member) { return is_sharded(member.tensor); })) {
    return write(members, folder, options, original_of(members));
  }
  // The others serve rank 0 the weights that it asks for.
  Ranks& ranks = *the_ranks();
  ranks.meet("headrace.save");
  ranks.together([&] {
    for (const Member& member : members) {
      if (const Shard* const shard = shard_of(member.tensor); shard != nullptr && shard->is_torn) Steps::refuse_torn();
    }
  });
  ranks.together(
      [&] {
        if (ranks.rank() == 0) write(members, folder, options, original_of(members));
      },
      "headrace.save");
}

void save_state_dict(const StateDict& tensors, const std::filesystem::path& folder, const WriteOptions& options) {
  std::vector<Member> members;
  for (const auto& [name, tensor] : tensors) {
    check_has_values(name, tensor);
    members.push_back({{{name}, tensor.sizes().vec(), {Layer::kOther}}, tensor});
  }
  write(join_ties(std::move(members)), folder, options, nullptr);
}

}  // namespace headrace::libtorch
