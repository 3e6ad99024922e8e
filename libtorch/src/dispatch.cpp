// Chooses how each operator runs on handles: as a view, fused, in parts, or on leases.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

#include "cell.h"
#include "convert.h"
#include "convolutions.h"
#include "fused.h"
#include "leases.h"
#include "operands.h"
#include "row_edits.h"
#include "tiles.h"

namespace headrace::libtorch {
namespace {

using Operands = c10::ArrayRef<c10::IValue>;
// It returns an undefined tensor for arguments that it does not take, and the operator then runs on leases.
using Route = at::Tensor (*)(Operands);

bool is_castable(at::ScalarType dtype) { return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf; }

void pass_down(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys.remove(kHandleKey), stack);
}

bool is_view(const c10::FunctionSchema& schema) {
  const bool aliases = !schema.arguments().empty() && schema.arguments()[0].alias_info() && !schema.is_mutable();
  return aliases || schema.name() == "aten::_unsafe_view";
}

// Puts the result in the place of the arguments.
void finish(const c10::OperatorHandle& op, torch::jit::Stack* stack, at::Tensor result) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(std::move(result));
}

void on_leases(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  std::vector<Borrowed> handles;
  for_each_tensor(schema, *stack, [&](const at::Tensor& tensor, bool is_written) {
    if (cell_of(tensor) != nullptr) handles.push_back({tensor, is_written});
  });
  if (handles.empty() || is_view(schema)) return pass_down(op, keys, stack);
  for (const auto route : {edit_rows, in_parts}) {
    at::Tensor result = route(op, torch::jit::last(*stack, schema.arguments().size()));
    if (result.defined()) return finish(op, stack, std::move(result));
  }
  if (const auto results = convolve_in_blocks(op, torch::jit::last(*stack, schema.arguments().size()));
      !results.empty()) {
    torch::jit::drop(*stack, schema.arguments().size());
    stack->insert(stack->end(), results.begin(), results.end());
    return;
  }
  with_values(schema.name(), handles, [&](const std::vector<at::Tensor>& views) {
    // The caller's stack would keep the leases after an error.
    torch::jit::Stack own(stack->end() - std::ssize(schema.arguments()), stack->end());
    auto next = views.begin();
    replace_tensors(own, [&](const at::Tensor& tensor) { return cell_of(tensor) != nullptr ? *next++ : tensor; });
    op.callBoxed(own);
    replace_tensors(own, [&](const at::Tensor& result) {
      for (std::size_t i = 0; i < views.size(); ++i) {
        if (result.is_same(views[i])) return handles[i].handle;
      }
      return result;
    });
    torch::jit::drop(*stack, schema.arguments().size());
    stack->insert(stack->end(), own.begin(), own.end());
  });
}

template <Route kRoute>
void routed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  at::Tensor result = kRoute(torch::jit::last(*stack, op.schema().arguments().size()));
  if (!result.defined()) return on_leases(op, keys, stack);
  finish(op, stack, std::move(result));
}

// The form of an operator whose last argument is `out`. An `out` that needs checking is for LibTorch.
template <Route kRoute>
at::Tensor route_into(Operands in) {
  const at::Tensor& out = in.back().toTensor();
  const at::Tensor result = kRoute(in);
  if (!result.defined() || out.scalar_type() != result.scalar_type() || !out.is_cpu()) return {};
  if (out.numel() == 0 && cell_of(out) == nullptr) out.resize_(result.sizes());
  return out.sizes() == result.sizes() ? out.copy_(result) : at::Tensor();
}

// For results that are as large as the weight and the caller's anyway, and views that sizes and strides cannot
// describe.
void on_a_copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::IValue& self = *(stack->end() - std::ssize(op.schema().arguments()));
  self = values_of(self.toTensor());
  pass_down(op, keys, stack);
}

at::Tensor route_mm(Operands in) { return fused::mm(in[0].toTensor(), in[1].toTensor()); }
at::Tensor route_mv(Operands in) { return fused::mv(in[0].toTensor(), in[1].toTensor()); }
at::Tensor route_bmm(Operands in) { return fused::bmm(in[0].toTensor(), in[1].toTensor()); }

at::Tensor route_addmm(Operands in) {
  return fused::addmm(in[0].toTensor(), in[1].toTensor(), in[2].toTensor(), in[3].toScalar(), in[4].toScalar());
}

at::Tensor route_embedding(Operands in) {
  return in[0].toTensor().dim() == 2 ? fused::rows(in[0].toTensor(), in[1].toTensor()) : at::Tensor();
}

at::Tensor route_index_select(Operands in) {
  const at::Tensor& table = in[0].toTensor();
  const bool takes_rows = (in[1].toInt() == 0 || in[1].toInt() == -table.dim()) && in[2].toTensor().dim() == 1;
  return takes_rows ? fused::rows(table, in[2].toTensor()) : at::Tensor();
}

at::Tensor route_clone(Operands in) {
  const at::Tensor& self = in[0].toTensor();
  if (cell_of(self) == nullptr) return {};
  if (!cell_of(self)->has_values()) return forked(self, self.scalar_type());
  const at::Tensor values = values_of(self);
  const auto format = in[1].toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
  return format == at::MemoryFormat::Preserve && values.is_non_overlapping_and_dense() ? values : values.clone(format);
}

at::Tensor route_copy(Operands in) {
  const at::Tensor& target = in[0].toTensor();
  Cell* const cell = cell_of(target);
  if (is_large(in[1].toTensor()) && target.sizes() == in[1].toTensor().sizes()) return {};  // It goes in parts.
  if (cell == nullptr) return target.copy_(values_of(in[1].toTensor()));
  if (!is_whole(target)) return {};
  // The old values are not needed, so the weight need not fit in the budget.
  cell->write(0, values_of(in[1].toTensor()).to(at::kCPU, target.scalar_type()).expand(target.sizes()).contiguous());
  return target;
}

// It is how torch::load fills a module.
at::Tensor route_set(Operands in) {
  const at::Tensor& target = in[0].toTensor();
  const at::Tensor& source = in[1].toTensor();
  const bool is_alike = target.sizes() == source.sizes() && target.scalar_type() == source.scalar_type();
  if (cell_of(target) != nullptr) return is_alike ? target.copy_(source) : at::Tensor();
  return target.set_(values_of(source));
}

// A cast that loses nothing of what is stored reads nothing. That is how Module::to keeps a model streamed. A cast to
// float64 gives values, because printing a tensor goes through one.
void to_copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Operands in = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor& self = in[0].toTensor();
  const Cell* const cell = cell_of(self);
  const at::ScalarType dtype = in[1].toOptional<at::ScalarType>().value_or(self.scalar_type());
  const auto format = in[6].toOptional<at::MemoryFormat>().value_or(at::MemoryFormat::Preserve);
  const bool stays = in[2].toOptional<at::Layout>().value_or(at::kStrided) == at::kStrided &&
                     in[3].toOptional<at::Device>().value_or(at::kCPU).is_cpu() &&
                     !in[4].toOptional<bool>().value_or(false) && format == at::MemoryFormat::Preserve;
  if (cell == nullptr || cell->shard() || !stays || !self.is_non_overlapping_and_dense() || !self.is_floating_point() ||
      !is_castable(dtype)) {
    return on_a_copy(op, keys, stack);
  }
  at::Tensor twin = forked(self, dtype);
  if (cell->has_values() && !holds_exactly(engine_dtype(self.scalar_type()), cell->format())) {
    cell_of(twin)->write(0, read(cell->weight(), 0, element_count(cell->shape()), self.scalar_type()));
  }
  finish(op, stack, std::move(twin));
}

// LibTorch's kernels for these look at no values, or take one tensor at a time.
bool needs_no_lease(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return is_view(schema) || name.ends_with("_like") || name.starts_with("aten::new_") ||
         name.starts_with("aten::_foreach_") || name == "aten::is_same_size" || name == "aten::detach_";
}

template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kKernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kKernel>();
}

bool register_all() {
  // They are never unregistered, since handles may outlive any static object.
  auto& fallback = *new torch::Library(torch::Library::IMPL, "_", kHandleKey, __FILE__, __LINE__);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kHandleKey, __FILE__, __LINE__);
  fallback.fallback(boxed<on_leases>());
  aten.impl("mm", boxed<routed<route_mm>>());
  aten.impl("mv", boxed<routed<route_mv>>());
  aten.impl("bmm", boxed<routed<route_bmm>>());
  aten.impl("addmm", boxed<routed<route_addmm>>());
  aten.impl("mm.out", boxed<routed<route_into<route_mm>>>());
  aten.impl("mv.out", boxed<routed<route_into<route_mv>>>());
  aten.impl("bmm.out", boxed<routed<route_into<route_bmm>>>());
  aten.impl("addmm.out", boxed<routed<route_into<route_addmm>>>());
  aten.impl("embedding", boxed<routed<route_embedding>>());
  aten.impl("index_select", boxed<routed<route_index_select>>());
  aten.impl("clone", boxed<routed<route_clone>>());
  aten.impl("copy_", boxed<routed<route_copy>>());
  aten.impl("set_.source_Tensor", boxed<routed<route_set>>());
  aten.impl("_to_copy", boxed<to_copy>());
  for (const char* name : {"view.dtype", "view_as_real", "view_as_complex", "_conj", "_neg_view"}) {
    aten.impl(name, boxed<on_a_copy>());
  }
  // A kernel for all back ends would take precedence over the fallback, and some of those reach for the data.
  using Key = c10::DispatchKey;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(kHandleKey) ||
        op->hasKernelForDispatchKey(Key::CompositeImplicitAutograd) || needs_no_lease(op->schema())) {
      continue;
    }
    if (op->hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
        op->hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional)) {
      aten.impl(c10::toString(name).c_str(), boxed<on_leases>());
    }
  }
  return true;
}

}  // namespace

void register_handle_kernels() { [[maybe_unused]] static const bool is_done = register_all(); }

}  // namespace headrace::libtorch
