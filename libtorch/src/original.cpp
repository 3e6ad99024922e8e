#include "original.h"

#include <algorithm>

#include "cell.h"

namespace headrace::libtorch {
namespace {

bool shows_as_stored(const at::Tensor& handle, const Stored& stored) {
  const View* const view = stored.view();
  if (view == nullptr) return is_whole(handle);
  return handle.sizes().equals(view->sizes) && handle.strides().equals(view->strides) && handle.storage_offset() == 0;
}

}  // namespace

bool Original::describes(const std::vector<Member>& members) const {
  const auto is_as_loaded = [&](const Member& member) {
    const auto source = sources.find(member.name());
    if (source == sources.end()) return false;
    const at::Tensor& tensor = member.tensor;
    if (const Cell* const cell = cell_of(tensor)) {
      return cell->original() == this && cell->name() == member.name() && !cell->is_edited() &&
             shows_as_stored(tensor, *source->second);
    }
    return !member.is_parameter &&
           tensor.cpu().flatten().equal(read_all({{*source->second, tensor.scalar_type()}}).front().flatten());
  };
  return tensors && members.size() == sources.size() && std::ranges::all_of(members, is_as_loaded);
}

const Original* original_of(const std::vector<Member>& members) {
  for (const Member& member : members) {
    if (const Cell* const cell = cell_of(member.tensor); cell != nullptr && cell->original()) return cell->original();
  }
  return nullptr;
}

}  // namespace headrace::libtorch
