// `save` and `save_state_dict`.
#include <algorithm>
#include <tuple>

#include "cell.h"
#include "convert.h"
#include "gloo.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/libtorch/checkpoints.h"
#include "headrace/text.h"
#include "model.h"

namespace headrace::libtorch {
namespace {

// Equal for tensors that are the same view of the same memory.
auto identity_of(const at::Tensor& tensor) {
  const void* const memory = tensor.numel() > 0 ? static_cast<const void*>(tensor.storage().unsafeGetStorageImpl())
                                                : tensor.unsafeGetTensorImpl();
  return std::tuple(memory, tensor.storage_offset(), tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec(),
                    tensor.is_conj(), tensor.is_neg());
}

// Each tensor once, under all its names.
std::vector<Member> join_ties(const std::vector<Member>& members) {
  std::vector<Member> unique;
  std::map<decltype(identity_of({})), std::size_t> places;
  for (const Member& member : members) {
    check_has_values(member.name(), member.tensor);
    const auto [place, is_new] = places.emplace(identity_of(member.tensor), unique.size());
    if (is_new) {
      unique.push_back(member);
      continue;
    }
    ModelTensor& first = unique[place->second].described;
    first.names.insert(first.names.end(), member.described.names.begin(), member.described.names.end());
    first.layers.insert(first.layers.end(), member.described.layers.begin(), member.described.layers.end());
  }
  return unique;
}

// A streamed weight goes out as it rests if that is exact, and otherwise in the dtype that it shows.
StorageFormat format_of(const at::Tensor& tensor, bool keeps_scales) {
  const StorageFormat shown{engine_dtype(tensor.scalar_type())};
  if (cell_of(tensor) == nullptr || !is_whole(tensor)) return shown;
  const StorageFormat stored = cell_of(tensor)->format();
  return holds_exactly(shown.dtype, stored) && (keeps_scales || !stored.scaled) ? stored : shown;
}

void write(const std::vector<Member>& members, const std::filesystem::path& folder, const WriteOptions& options) {
  const Plainly plainly;
  const std::optional<DType> storage_dtype = storage_argument(options.storage_dtype);
  // Partly in scaled fp8, a checkpoint would be neither small nor readable by other libraries.
  const bool keeps_scales = storage_dtype || std::none_of(members.begin(), members.end(), [](const Member& member) {
                              return cell_of(member.tensor) != nullptr && cell_of(member.tensor)->contents().left_fp8;
                            });
  SaveOptions saving{parse_size(options.max_shard_size.text), options.variant};
  std::vector<OutgoingTensor> tensors;
  std::map<std::string, DType> dtypes;
  for (const Member& member : join_ties(members)) {
    const ModelTensor& described = member.described;
    const StorageFormat format = choose_storage(format_of(member.tensor, keeps_scales), described.shape, storage_dtype,
                                                sensitivity_of(described));
    tensors.push_back({member.name(), format, described.shape,
                       [tensor = member.tensor, format] { return writer_of(current_weight(tensor), format); }});
    dtypes[member.name()] = format.dtype;
    for (std::size_t i = 1; i < described.names.size(); ++i) saving.ties[described.names[i]] = member.name();
  }
  for (const auto& [name, count] : save_checkpoint(folder, tensors, saving).clamped)
    warn_of_clamping(name, count, dtypes.at(name));
}

}  // namespace

void save(const torch::nn::Module& model, const std::filesystem::path& folder, const WriteOptions& options) {
  const std::vector<Member> members = members_of(model);
  if (std::none_of(members.begin(), members.end(), [](const Member& member) { return is_sharded(member.tensor); })) {
    return write(members, folder, options);
  }
  // The others serve rank 0 the weights that it asks for.
  Ranks& ranks = *the_ranks();
  ranks.meet("headrace.save");
  ranks.together(
      [&] {
        if (ranks.rank() == 0) write(members, folder, options);
      },
      "headrace.save");
}

void save_state_dict(const StateDict& tensors, const std::filesystem::path& folder, const WriteOptions& options) {
  std::vector<Member> members;
  for (const auto& [name, tensor] : tensors) {
    check_has_values(name, tensor);
    members.push_back({{{name}, tensor.sizes().vec(), {Layer::kOther}}, tensor});
  }
  write(members, folder, options);
}

}  // namespace headrace::libtorch
