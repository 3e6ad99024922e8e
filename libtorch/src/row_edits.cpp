#include "row_edits.h"

#include <ATen/ops/tensor.h>

#include "cell.h"
#include "convert.h"
#include "fused.h"
#include "headrace/internal/tiles.h"
#include "operands.h"
#include "tiles.h"

namespace headrace::libtorch {
namespace {

struct RowNumbers {
  at::Tensor numbers;  // Undefined if the operator does not choose rows.
  bool wraps = false;  // Negative numbers count from the end.
};

RowNumbers row_numbers_of(const std::string& name, c10::ArrayRef<c10::IValue> in) {
  if (name == "aten::embedding_renorm_") return {in[1].toTensor()};
  if (name == "aten::index_put_") {
    const c10::ArrayRef<c10::IValue> indices = in[1].toListRef();
    return {!indices.empty() && indices[0].isTensor() ? indices[0].toTensor() : at::Tensor(), true};
  }
  const bool fills = name == "aten::index_fill_";
  if (!fills && name != "aten::index_add_" && name != "aten::index_copy_") return {};
  const bool along_rows = in[1].isInt() && (in[1].toInt() == 0 || in[1].toInt() == -in[0].toTensor().dim());
  return {along_rows ? in[2].toTensor() : at::Tensor(), fills};
}

}  // namespace

at::Tensor edit_rows(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const RowNumbers chosen = row_numbers_of(op.schema().name(), arguments);
  if (!chosen.numbers.defined()) return {};
  const at::Tensor& table = arguments[0].toTensor();
  Cell* const cell = cell_of(table);
  if (cell == nullptr || !is_large(table) || !is_whole(table)) return {};
  std::int64_t largest = 0;
  int uses = 0;  // Each of the table and its numbers is replaced below, so neither may stand anywhere else.
  for_each_tensor(op.schema(), arguments, [&](const at::Tensor& each, bool) {
    uses += cell_of(each) == cell || each.is_same(chosen.numbers) ? 1 : 0;
    if (cell_of(each) == nullptr) largest = std::max(largest, each.numel());
  });
  at::Tensor numbers = values_of(chosen.numbers);
  const bool is_mask = op.schema().name() == "aten::index_put_" && numbers.scalar_type() == at::kBool;
  if (is_mask && numbers.sizes().equals({table.size(0)})) numbers = numbers.nonzero().squeeze(1);
  if (uses != 2 || (numbers.scalar_type() != at::kLong && numbers.scalar_type() != at::kInt)) return {};
  const at::Tensor flat = numbers.to(at::kLong).contiguous();
  const auto tile =
      static_cast<std::int64_t>(internal::tile_bytes(cell->store()->stats().budget_bytes) / table.itemsize());
  const auto distinct = internal::choose_rows(
      table.sizes().vec(), {flat.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(flat.numel())}, chosen.wraps,
      tile, largest);
  if (!distinct) return {};
  at::Tensor places = at::tensor(distinct->places, at::kLong).view(numbers.sizes()).to(numbers.scalar_type());

  internal::Cell& editable = cell->editable();
  const internal::EditLock lock({editable.id()}, execution());
  const internal::Cell::Version version = editable.version();
  const at::Tensor values = fused::rows(table, at::tensor(distinct->rows, at::kLong));
  torch::jit::Stack own = arguments.vec();
  replace_tensors(own, [&](const at::Tensor& each) {
    if (each.is_same(chosen.numbers)) return places;
    return each.is_same(table) ? values : values_of(each);
  });
  op.callBoxed(own);
  editable.write_entries(distinct->rows, bytes_of(values), engine_dtype(values.scalar_type()), version, execution());
  return table;
}

}  // namespace headrace::libtorch
