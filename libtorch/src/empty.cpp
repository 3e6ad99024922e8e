// Building a module without its weights. A parameter is a tensor that was made here and has since been told to require
// a gradient. It loses its memory at the next operator, which is before any initialiser can touch it.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "cell.h"
#include "headrace/libtorch/streaming.h"
#include "operands.h"

namespace headrace::libtorch {
namespace {

// It lies above autograd, and is meant for this.
constexpr c10::DispatchKey kBuildingKey = c10::DispatchKey::DeferredInit;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// An initialiser may give the latest parameters memory again, with set_data.
constexpr std::size_t kWatchedParameters = 8;

struct Made {
  std::vector<WeakTensor> undecided;
  std::vector<WeakTensor> parameters;
};

Made& made_on_this_thread() {
  thread_local Made made;
  return made;
}

void empty_the_parameters() {
  std::size_t latest = kWatchedParameters;
  const c10::impl::ExcludeDispatchKeyGuard outside(kBuildingKey);
  Made& made = made_on_this_thread();
  std::erase_if(made.undecided, [&](const WeakTensor& weak) {
    const at::Tensor tensor(weak.lock());
    if (tensor.defined() && !tensor.requires_grad()) return false;
    if (tensor.defined() && tensor.is_leaf()) {
      made.parameters.push_back(weak);
      ++latest;
    }
    return true;
  });
  for (const WeakTensor& weak : std::span(made.parameters).last(std::min(latest, made.parameters.size()))) {
    const at::Tensor tensor(weak.lock());
    if (!tensor.defined() || cell_of(tensor) != nullptr || !tensor.is_cpu()) continue;
    const c10::InferenceMode as_it_was_made(tensor.is_inference());
    tensor.set_data(make_handle({"", tensor.sizes().vec()}, tensor.scalar_type()));
  }
}

bool is_valueless(const at::Tensor& tensor) { return cell_of(tensor) != nullptr && !cell_of(tensor)->has_values(); }

void while_building(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  empty_the_parameters();
  const c10::impl::ExcludeDispatchKeyGuard outside(kBuildingKey);
  const c10::FunctionSchema& schema = op.schema();
  std::vector<at::Tensor> written;
  for_each_tensor(schema, *stack, [&](const at::Tensor& tensor, bool is_written) {
    if (is_written) written.push_back(tensor);
  });
  if (written.size() == 1 && is_valueless(written[0]) && schema.returns().size() == 1 &&
      schema.name() != "aten::detach_") {
    torch::jit::drop(*stack, schema.arguments().size());
    stack->emplace_back(written[0]);
    return;
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kBuildingKey), stack);
  if (!written.empty() || schema.returns().size() != 1 || !stack->back().isTensor()) return;
  const at::Tensor& made = stack->back().toTensor();
  if (made.defined() && made.is_cpu() && made.layout() == at::kStrided && cell_of(made) == nullptr) {
    made_on_this_thread().undecided.emplace_back(made.getIntrusivePtr());
  }
}

class Building {
 public:
  Building() {
    [[maybe_unused]] static const torch::Library& library =
        (new torch::Library(torch::Library::IMPL, "_", kBuildingKey, __FILE__, __LINE__))
            ->fallback(torch::CppFunction::makeFromBoxedFunction<while_building>());
    register_handle_kernels();
  }
  Building(const Building&) = delete;
  ~Building() {
    empty_the_parameters();
    if (is_outermost_) made_on_this_thread() = {};
  }

 private:
  bool is_outermost_ = !c10::impl::tls_is_dispatch_key_included(kBuildingKey);
  c10::impl::IncludeDispatchKeyGuard inside_{kBuildingKey};
};

}  // namespace

std::shared_ptr<void> detail::begin_empty_weights() { return std::make_shared<Building>(); }

}  // namespace headrace::libtorch
