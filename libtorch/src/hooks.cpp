#include "headrace/libtorch/hooks.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace::libtorch {
namespace {

using Chain = detail::Hookable::Chain;

// One for all modules, so that they stay copyable. It is held only to swap a pointer.
std::mutex& chains_mutex() {
  static std::mutex mutex;
  return mutex;
}

void apply_hook(const std::function<void(torch::nn::Module&, Tensors)>& hook, torch::nn::Module& module,
                const std::vector<at::Tensor*>& places) {
  if (!hook) return;
  std::vector<at::Tensor> tensors;
  tensors.reserve(places.size());
  for (const at::Tensor* place : places) tensors.push_back(*place);
  hook(module, tensors);
  for (std::size_t i = 0; i < places.size(); ++i) *places[i] = std::move(tensors[i]);
}

}  // namespace

std::shared_ptr<const Chain> detail::Hookable::chain() const {
  const std::lock_guard lock(chains_mutex());
  return chain_;
}

void detail::Hookable::change(const std::function<void(Chain&)>& edit) {
  while (true) {
    const std::shared_ptr<const Chain> old = chain();
    const auto edited = old ? std::make_shared<Chain>(*old) : std::make_shared<Chain>();
    edit(*edited);
    const std::lock_guard lock(chains_mutex());
    if (chain_ != old) continue;
    chain_ = edited->empty() ? nullptr : edited;
    return;
  }
}

void detail::Hookable::run(const Chain& chain, torch::nn::Module& module, const Places& inputs,
                           const std::function<Places()>& forward) {
  std::size_t begun = 0;
  std::exception_ptr first_error;
  try {
    for (; begun < chain.size(); ++begun) apply_hook(chain[begun].second.pre_forward, module, inputs);
    const bool no_grad = std::any_of(chain.begin(), chain.end(), [](const auto& each) { return each.second.no_grad; });
    const Places outputs = [&] {
      const at::AutoGradMode mode(at::GradMode::is_enabled() && !no_grad);
      return forward();
    }();
    for (const auto& [id, hook] : chain) apply_hook(hook.post_forward, module, outputs);
  } catch (...) {
    first_error = std::current_exception();
  }
  while (begun > 0) {
    try {
      if (const Hook& hook = chain[--begun].second; hook.cleanup) hook.cleanup(module);
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

HookId add_hook(torch::nn::Module& module, Hook hook, bool append) {
  auto* const hookable = dynamic_cast<detail::Hookable*>(&module);
  if (hookable == nullptr) {
    throw ArgumentError(c10::str("This ", printable(module.name()),
                                 " calls no hooks. Declare it as headrace::libtorch::Hooked<its type>."));
  }
  static std::atomic<std::uint64_t> count;
  const HookId id{++count};
  hookable->change([&](Chain& chain) {
    if (!append) chain.clear();
    chain.emplace_back(id, hook);
  });
  return id;
}

bool remove_hook(torch::nn::Module& module, HookId id) {
  bool was_there = false;
  if (auto* const hookable = dynamic_cast<detail::Hookable*>(&module)) {
    hookable->change([&](Chain& chain) {
      was_there = std::erase_if(chain, [&](const auto& each) { return each.first == id; }) > 0;
    });
  }
  return was_there;
}

void remove_hooks(torch::nn::Module& module, bool recurse) {
  if (auto* const hookable = dynamic_cast<detail::Hookable*>(&module))
    hookable->change([](Chain& chain) { chain.clear(); });
  if (!recurse) return;
  for (const auto& child : module.children()) {
    if (child) remove_hooks(*child, true);
  }
}

}  // namespace headrace::libtorch
