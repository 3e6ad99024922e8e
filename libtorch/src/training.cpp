#include "headrace/libtorch/training.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <mutex>

#include "cell.h"
#include "convert.h"
#include "gloo.h"
#include "headrace/error.h"
#include "headrace/libtorch/streaming.h"
#include "headrace/sharded_adam.h"
#include "headrace/text.h"
#include "model.h"

namespace headrace::libtorch {
namespace {

void reduce_gradient(const at::Tensor& parameter, Shard& shard) {
  const at::Tensor gradient = std::exchange(parameter.mutable_grad(), at::Tensor());
  if (!gradient.defined()) return;
  const auto dense =
      std::make_shared<at::Tensor>((gradient.is_sparse() ? gradient.to_dense() : gradient).detach().contiguous());
  if (dense->scalar_type() != torch_dtype(shard.layout().dtype) || !dense->sizes().equals(shard.layout().shape) ||
      !dense->is_cpu()) {
    throw ArgumentError("A gradient differs from its parameter in size or dtype. Check its hooks.");
  }
  shard.reduce({bytes_of(*dense).data(), dense}, execution().threads);
}

class HandOver final : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit HandOver(Shard& shard) : shard_(shard) {}
  void operator()(const torch::autograd::Variable& parameter) override { reduce_gradient(parameter, shard_); }

 private:
  Shard& shard_;
};

at::Tensor generator_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(const at::Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

// Every rank starts with the values that rank 0 has.
void copy_buffers(const std::vector<Member>& buffers, at::ScalarType dtype, Ranks& ranks) {
  std::string shapes;
  for (const Member& buffer : buffers) shapes += format_shape(buffer.described.shape);
  ranks.meet("copying buffers of " + shapes);
  for (const Member& buffer : buffers) {
    const at::Tensor& old = buffer.tensor;
    const at::Tensor values = values_of(old).to(old.is_floating_point() ? dtype : old.scalar_type(), false, true,
                                                at::MemoryFormat::Contiguous);
    if (values.numel() > 0) ranks.broadcast(bytes_of(values), 0);
    put(buffer, values);
  }
}

}  // namespace

struct Trainer::State {
  std::shared_ptr<Ranks> ranks;
  TrainingConfig config;
  ShardedAdam optimizer;
  std::vector<Member> parameters;  // In the order of the shards.
  std::vector<Member> buffers;
  int exceptions_at_start = std::uncaught_exceptions();

  template <typename Action>
  void for_each_trained(const Action& action) const {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      Shard& shard = *optimizer.shards()[i];
      if (!shard.layout().is_trained) continue;
      action(parameters[i].tensor, shard);
      for (const at::Tensor& twin : parameters[i].twins) {
        if (twin.requires_grad()) action(twin, shard);
      }
    }
  }

  // Gradients from a plain `loss.backward()`, which has not scaled them.
  void reduce_plain_gradients() {
    bool any = false;
    for_each_trained([&](const at::Tensor& parameter, Shard&) { any = any || parameter.grad().defined(); });
    if (!any) return;
    optimizer.backward(NAN, [&] {
      const double factor = optimizer.steps().loss_scale() / static_cast<double>(config.accumulation_steps);
      for_each_trained([&](const at::Tensor& parameter, Shard& shard) {
        if (!parameter.grad().defined()) return;
        parameter.mutable_grad() = parameter.grad().detach() * factor;
        reduce_gradient(parameter, shard);
      });
    });
    drop_plain_gradients();
  }

  void drop_plain_gradients() const {
    for_each_trained([](const at::Tensor& parameter, Shard&) { parameter.mutable_grad().reset(); });
  }

  void check_parameters() const {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Member& parameter = parameters[i];
      if (parameter.tensor.grad().defined() && !optimizer.shards()[i]->layout().is_trained) {
        throw ArgumentError(
            c10::str(in_quotes(parameter.name()),
                     " was frozen at initialize, and has no place in the optimizer. Freeze it only after that."));
      }
      if (is_sharded(parameter.tensor) || parameter.tensor.numel() == 0) continue;
      throw ArgumentError(
          c10::str(in_quotes(parameter.name()), " was cast, moved or replaced after initialize. Do that before it."));
    }
  }

  // The state of the random generator is saved as a buffer, under a name that no module can give to one.
  std::vector<TrainingBuffer> buffer_memory(const at::Tensor& generator) const {
    std::vector<TrainingBuffer> memory{
        {".generator", DType::kU8, generator.sizes().vec(), bytes_of(generator), true, true}};
    for (const Member& buffer : buffers) {
      if (!buffer.tensor.is_contiguous()) put(buffer, buffer.tensor.contiguous());
      memory.push_back({buffer.name(), engine_dtype(buffer.tensor.scalar_type()), buffer.tensor.sizes().vec(),
                        bytes_of(buffer.tensor)});
    }
    return memory;
  }
};

Trainer::Trainer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Trainer::Trainer(Trainer&&) noexcept = default;

Trainer::~Trainer() {
  if (!state_ || state_->ranks->shares_memory() || state_->ranks->is_broken() ||
      std::uncaught_exceptions() > state_->exceptions_at_start)
    return;
  try {
    state_->ranks->wait(Waiting::kExit);
  } catch (const HeadraceError&) {  // The ranks that are still at work report it.
    return;
  }
}

int Trainer::rank() const { return state_->ranks->rank(); }
int Trainer::world_size() const { return state_->ranks->size(); }
std::int64_t Trainer::global_steps() const { return state_->optimizer.steps().global_steps; }
std::optional<double> Trainer::gradient_norm() const { return state_->optimizer.steps().gradient_norm(); }
double Trainer::learning_rate() const { return state_->optimizer.learning_rate(); }
void Trainer::set_learning_rate(double rate) { state_->optimizer.set_learning_rate(rate); }
StoreStats Trainer::stats() const { return state_->optimizer.stats(); }

at::Tensor Trainer::backward(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    throw ArgumentError("backward takes one value that depends on the parameters. Compute the loss with gradients on.");
  }
  state_->reduce_plain_gradients();
  state_->ranks->note_backward();
  // The hooks last only for this pass, because a plain `loss.backward()` has not scaled its gradients.
  const auto unhook = c10::make_scope_exit([&] {
    state_->for_each_trained([](const at::Tensor& parameter, Shard&) {
      torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
    });
  });
  state_->for_each_trained([](const at::Tensor& parameter, Shard& shard) {
    torch::autograd::impl::set_post_acc_grad_hooks(parameter, std::make_unique<HandOver>(shard));
  });
  const at::Tensor share = loss / state_->config.accumulation_steps;
  state_->optimizer.backward(share.item<double>(),
                             [&] { (share.to(at::kFloat) * state_->optimizer.steps().loss_scale()).backward(); });
  state_->ranks->wait(Waiting::kBackward);
  return share.detach();
}

void Trainer::step() {
  state_->reduce_plain_gradients();
  state_->check_parameters();
  state_->optimizer.step(execution().threads);
}

void Trainer::zero_grad() {
  state_->optimizer.discard_gradients();
  state_->drop_plain_gradients();
}

double Trainer::mean(double value) {
  state_->ranks->meet("mean");
  return state_->ranks->sum(value) / world_size();
}

void Trainer::save_checkpoint(const std::filesystem::path& folder, const std::optional<std::string>& tag) {
  state_->check_parameters();
  state_->reduce_plain_gradients();
  const at::Tensor generator = generator_state();
  state_->optimizer.save(folder, tag.value_or(c10::str("global_step", global_steps())),
                         state_->buffer_memory(generator), execution().threads);
}

std::optional<std::filesystem::path> Trainer::load_checkpoint(const std::filesystem::path& folder,
                                                              const std::optional<std::string>& tag) {
  state_->check_parameters();
  const at::Tensor generator = generator_state();
  auto found = state_->optimizer.load(folder, tag, state_->buffer_memory(generator), execution().threads);
  if (!found) return found;
  state_->drop_plain_gradients();
  set_generator_state(generator);
  return found;
}

Trainer initialize(torch::nn::Module& model, std::string_view config, const TrainOptions& options) {
  const Plainly plainly;
  std::vector<Member> parameters;
  std::vector<Member> buffers;
  for (Member& member : members_of(model)) {
    check_has_values(member.name(), member.tensor);
    check_replaceable(member);
    if (!member.tensor.is_cpu()) {
      throw ArgumentError(c10::str(in_quotes(member.name()), " is on ", member.tensor.device(),
                                   ". From C++, models train on the CPU: move it there."));
    }
    (member.is_parameter ? parameters : buffers).push_back(std::move(member));
  }
  const std::shared_ptr<Ranks>& ranks = the_ranks();
  TrainingConfig settings =
      parse_training_config(config, ranks->size(), {options.budget ? options.budget->text : "", options.offload_dir});
  for (const std::string& warning : settings.warnings) TORCH_WARN(warning);
  if (settings.budget.empty() &&
      std::any_of(parameters.begin(), parameters.end(), [](const Member& each) { return cell_of(each.tensor); })) {
    settings.budget = std::to_string(libtorch::stats(model).budget_bytes);
  }
  std::vector<ShardLayout> layouts;
  layouts.reserve(parameters.size());
  for (const auto& [described, tensor, is_parameter, twins] : parameters) {
    layouts.push_back({described.names[0], described.shape,
                       tensor.is_floating_point() ? settings.dtype : engine_dtype(tensor.scalar_type()), settings.stage,
                       stays_whole(settings, described.shape), tensor.requires_grad(), use_of(described)});
  }

  ShardedAdam optimizer(ranks, settings, layouts);
  copy_buffers(buffers, torch_dtype(settings.buffer_dtype.value_or(settings.dtype)), *ranks);
  std::shared_ptr<WeightStore> store;
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const at::Tensor& tensor = parameters[i].tensor;
    const std::shared_ptr<Shard>& shard = optimizer.shards()[i];
    optimizer.fill(i, current_weight(tensor), cell_of(tensor) != nullptr, execution().threads);
    if (!store) store = std::make_shared<WeightStore>(shard->store());
    tensor.mutable_grad().reset();
    put(parameters[i], shard->whole() ? whole_tensor(shard)
                                      : make_handle({layouts[i].name, layouts[i].shape, store, std::nullopt, shard},
                                                    torch_dtype(layouts[i].dtype)));
  }
  return Trainer(std::make_unique<Trainer::State>(
      Trainer::State{ranks, settings, std::move(optimizer), std::move(parameters), std::move(buffers)}));
}

}  // namespace headrace::libtorch
