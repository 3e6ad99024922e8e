#include "tiles.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "cell.h"
#include "convert.h"
#include "headrace/internal/tiles.h"
#include "operands.h"

namespace headrace::libtorch {
namespace {

using internal::Box;
using Arguments = c10::ArrayRef<c10::IValue>;

std::vector<Box> tiles_of(const Shape& shape, c10::ArrayRef<at::Tensor> tensors, std::int64_t most_values) {
  std::vector<Shape> strides;
  for (const at::Tensor& tensor : tensors) {
    if (cell_of(tensor) != nullptr) strides.push_back(tensor.expand(shape).strides().vec());
  }
  return internal::tiles(shape, strides, most_values);
}

// What a tensor contributes to a box of the shape that it broadcasts to.
at::Tensor part_of(at::Tensor tensor, const Box& box) {
  for (std::int64_t dim = 0; tensor.defined() && dim < tensor.dim(); ++dim) {
    const auto [first, end] = box[box.size() - tensor.dim() + dim];
    if (tensor.size(dim) != 1) tensor = tensor.slice(dim, first, end);
  }
  return tensor;
}

template <typename Replacement>
at::Tensor call_with(const c10::OperatorHandle& op, Arguments arguments, const Replacement& replacement) {
  torch::jit::Stack own = arguments.vec();
  replace_tensors(own, replacement);
  op.callBoxed(own);
  return own.back().toTensor();
}

bool is_elementwise(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_") return true;
  return op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded);
}

// A target that overlaps itself, or an operand in part, is for LibTorch to judge.
bool can_write_in_parts(const at::Tensor& target, c10::ArrayRef<at::Tensor> operands) {
  const auto is_harmless = [&](const at::Tensor& other) {
    // `is_alias_of` would ask a handle for its address.
    if (other.storage().unsafeGetStorageImpl() != target.storage().unsafeGetStorageImpl()) return true;
    return other.storage_offset() == target.storage_offset() && other.sizes() == target.sizes() &&
           other.strides() == target.strides();
  };
  return !internal::may_repeat_values({target.sizes().vec(), target.strides().vec()}) &&
         std::all_of(operands.begin(), operands.end(), is_harmless);
}

void edit_in_panels(const c10::OperatorHandle& op, Arguments arguments, const at::Tensor& target) {
  const View view{target.sizes().vec(), target.strides().vec(), target.storage_offset()};
  const auto change = [&](std::int64_t first, const at::Tensor& values) {
    for (const Box& box : internal::boxes_within(view, first, first + values.numel())) {
      const at::Tensor part = part_of(target, box);
      const at::Tensor memory = values.as_strided(part.sizes(), part.strides(), part.storage_offset() - first);
      call_with(op, arguments,
                [&](const at::Tensor& each) { return each.is_same(target) ? memory : values_of(part_of(each, box)); });
    }
  };
  cell_of(target)->edit(view.offset, view.offset + span_of(target), target.scalar_type(), change);
}

at::Tensor elementwise(const c10::OperatorHandle& op, Arguments arguments, const std::vector<at::Tensor>& operands,
                       const at::Tensor& target, std::int64_t most_values) {
  Shape shape;
  for (const at::Tensor& each : operands) shape = at::infer_size(shape, each.sizes());
  if (element_count(shape) == 0) return {};
  if (target.defined() && !(target.sizes().equals(shape) && can_write_in_parts(target, operands))) return {};
  if (cell_of(target) != nullptr) {
    edit_in_panels(op, arguments, target);
    return target;
  }
  at::Tensor result = target;
  for (const Box& box : tiles_of(shape, operands, most_values)) {
    // Copies, since one lease would have to cover all the views of a weight, however far apart they lie.
    const at::Tensor part =
        call_with(op, arguments, [&](const at::Tensor& each) { return values_of(part_of(each, box)); });
    if (target.defined()) continue;
    if (!result.defined()) result = at::empty(shape, part.options());
    part_of(result, box).copy_(part);
  }
  return result;
}

// Reducing the results of two tiles gives the result of both.
using Reduce = at::Tensor (*)(const at::Tensor& values, at::IntArrayRef dims, const at::Scalar& order);

Reduce reduction_of(const c10::FunctionSchema& schema) {
  using Values = const at::Tensor&;
  using Order = const at::Scalar&;
  const Reduce sum = [](Values values, at::IntArrayRef dims, Order) { return values.sum(dims, true); };
  const Reduce most = [](Values values, at::IntArrayRef dims, Order) { return values.amax(dims, true); };
  const Reduce least = [](Values values, at::IntArrayRef dims, Order) { return values.amin(dims, true); };
  const Reduce any = [](Values values, at::IntArrayRef dims, Order) { return values.any(dims, true); };
  const Reduce all = [](Values values, at::IntArrayRef dims, Order) { return values.all(dims, true); };
  const Reduce norm = [](Values values, at::IntArrayRef dims, Order order) {
    return at::linalg_vector_norm(values, order, dims, true);
  };
  static const std::map<std::string, Reduce> kReductions{{"aten::sum", sum},    {"aten::mean", sum},
                                                         {"aten::amax", most},  {"aten::max", most},
                                                         {"aten::amin", least}, {"aten::min", least},
                                                         {"aten::any", any},    {"aten::all", all},
                                                         {"aten::norm", norm},  {"aten::linalg_vector_norm", norm}};
  const auto found = kReductions.find(schema.name());
  return found == kReductions.end() ? nullptr : found->second;
}

at::Tensor reduced(const c10::OperatorHandle& op, Arguments arguments, Reduce reduce, std::int64_t most_values) {
  const auto option = [&](const char* name) {
    const std::optional<int> place = op.schema().argumentIndexWithName(name);
    return place ? arguments[*place] : c10::IValue();
  };
  const at::Tensor& weight = arguments[0].toTensor();
  const c10::IValue given = option("dim");
  const at::Scalar order = (option("p").isNone() ? option("ord") : option("p")).toOptional<at::Scalar>().value_or(2);
  // A norm of order 0 is a count, and an empty list of dimensions means something else to each operator.
  if (order.equal(0) || (given.isIntList() && given.toIntList().empty() && op.schema().overload_name() == "dims"))
    return {};

  // On a few values, LibTorch itself checks the arguments and chooses the result's dtype.
  Shape shape = weight.sizes().vec();
  for (std::int64_t& size : shape) size = std::min<std::int64_t>(size, 2);
  const at::ScalarType dtype =
      call_with(op, arguments, [&](const at::Tensor&) { return at::ones(shape, weight.scalar_type()); }).scalar_type();

  Shape dims = given.isInt() ? Shape{given.toInt()} : given.isNone() ? Shape() : given.toIntVector();
  if (dims.empty()) {
    dims.resize(weight.dim());
    std::iota(dims.begin(), dims.end(), 0);
  }
  shape = weight.sizes().vec();
  for (std::int64_t& dim : dims) shape[dim = at::maybe_wrap_dim(dim, weight.dim())] = 1;
  at::Tensor total;
  for (const Box& box : tiles_of(weight.sizes().vec(), weight, most_values)) {
    at::Tensor values = values_of(part_of(weight, box));
    if (!option("dtype").isNone()) values = values.to(option("dtype").toScalarType());
    at::Tensor part =
        reduce(values.is_floating_point() && values.itemsize() < 4 ? values.to(at::kFloat) : values, dims, order);
    if (!total.defined()) total = at::empty(shape, part.options());
    const bool is_first = std::all_of(dims.begin(), dims.end(), [&](std::int64_t dim) { return box[dim].first == 0; });
    part_of(total, box).copy_(is_first ? part : reduce(at::stack({part_of(total, box), part}), 0, order)[0]);
  }
  if (op.schema().name() == "aten::mean") total /= weight.numel() / total.numel();
  const bool keeps_dims = option("keepdim").toOptional<bool>().value_or(false);
  return (keeps_dims ? total : total.squeeze(dims)).to(dtype);
}

}  // namespace

std::int64_t tile_values(c10::ArrayRef<at::Tensor> tensors) {
  std::uint64_t whole_bytes = 0;
  std::uint64_t value_bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (cell_of(tensor) == nullptr) continue;
    if (!cell_of(tensor)->has_values()) return 0;
    whole_bytes += span_of(tensor) * tensor.itemsize();
    value_bytes += tensor.itemsize();
  }
  if (whole_bytes <= internal::kLeastTileBytes) return 0;
  std::uint64_t limit = whole_bytes;
  for (const at::Tensor& tensor : tensors) {
    const Cell* const cell = cell_of(tensor);
    if (cell != nullptr) limit = std::min(limit, internal::tile_bytes(cell->store()->stats().budget_bytes));
  }
  return limit == whole_bytes ? 0 : static_cast<std::int64_t>(limit / std::max<std::uint64_t>(value_bytes, 1));
}

at::Tensor in_parts(const c10::OperatorHandle& op, Arguments arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.returns().size() != 1 || schema.returns()[0].type()->kind() != c10::TypeKind::TensorType) return {};
  std::vector<at::Tensor> operands;
  at::Tensor target;
  bool is_strided = true;
  for_each_tensor(schema, arguments, [&](const at::Tensor& tensor, bool is_written) {
    operands.push_back(tensor);
    is_strided = is_strided && tensor.layout() == at::kStrided && !tensor.is_nested();
    if (is_written) target = tensor;
  });
  const std::int64_t most_values = is_strided ? tile_values(operands) : 0;
  if (most_values == 0) return {};
  // An `out` of another shape is resized, so it takes no part in broadcasting.
  if (target.defined() && target.numel() == 0) return {};
  Snapshot snapshot(cell_of(target));
  torch::jit::Stack kept = arguments.vec();
  replace_tensors(kept, [&](const at::Tensor& each) { return snapshot.of(each); });
  if (is_elementwise(op)) return elementwise(op, kept, operands, target, most_values);
  const Reduce reduce = operands.size() == 1 ? reduction_of(schema) : nullptr;
  return reduce == nullptr ? at::Tensor() : reduced(op, kept, reduce, most_values);
}

}  // namespace headrace::libtorch
