// Hooks before and after `forward`. LibTorch's is not virtual, so a module is declared as Hooked<Its type> to get them.
#pragma once

#include <ATen/core/grad_mode.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace headrace::libtorch {

// A call's tensors in order, also those inside optionals, vectors, pairs and tuples. A hook may assign to them.
using Tensors = std::span<at::Tensor>;

// Each part is optional. They run on the calling thread, in the order in which the hooks were added.
struct Hook {
  std::function<void(torch::nn::Module&, Tensors inputs)> pre_forward{};
  std::function<void(torch::nn::Module&, Tensors outputs)> post_forward{};
  // Ends every call that got past this hook's `pre_forward`, whatever was thrown since. These run in reverse order.
  std::function<void(torch::nn::Module&)> cleanup{};
  bool no_grad = false;  // `forward` itself then records no graph.
};

enum class HookId : std::uint64_t {};

// These are thread-safe, and may be called from a hook. A call that is under way keeps the hooks that it began with.
// The module owns its hooks, and `clone` does not copy them.

// Replaces the module's hooks, or with `append` goes after them. Throws ArgumentError unless the module is Hooked.
HookId add_hook(torch::nn::Module& module, Hook hook, bool append = false);
// False if the module does not have it.
bool remove_hook(torch::nn::Module& module, HookId id);
void remove_hooks(torch::nn::Module& module, bool recurse = false);

namespace detail {

class Hookable {
 public:
  using Chain = std::vector<std::pair<HookId, Hook>>;

  std::shared_ptr<const Chain> chain() const;
  void change(const std::function<void(Chain&)>& edit);

 protected:
  using Places = std::vector<at::Tensor*>;

  // `forward` makes the call, and returns where its outputs are.
  static void run(const Chain& chain, torch::nn::Module& module, const Places& inputs,
                  const std::function<Places()>& forward);

 private:
  std::shared_ptr<const Chain> chain_;
};

template <typename Value>
inline constexpr bool kHoldsTensors = std::is_same_v<Value, at::Tensor>;
template <typename Value>
inline constexpr bool kHoldsTensors<std::optional<Value>> = kHoldsTensors<Value>;
template <typename Value>
inline constexpr bool kHoldsTensors<std::vector<Value>> = kHoldsTensors<Value>;
template <typename First, typename Second>
inline constexpr bool kHoldsTensors<std::pair<First, Second>> = kHoldsTensors<First> || kHoldsTensors<Second>;
template <typename... Values>
inline constexpr bool kHoldsTensors<std::tuple<Values...>> = (kHoldsTensors<Values> || ...);

template <typename Value>
void find_tensors([[maybe_unused]] Value& value, [[maybe_unused]] std::vector<at::Tensor*>& places) {
  if constexpr (!kHoldsTensors<Value>) {
    return;
  } else if constexpr (std::is_same_v<Value, at::Tensor>) {
    places.push_back(&value);
  } else if constexpr (requires { value.has_value(); }) {
    if (value) find_tensors(*value, places);
  } else if constexpr (requires { value.begin(); }) {
    for (auto& item : value) find_tensors(item, places);
  } else {
    std::apply([&](auto&... items) { (find_tensors(items, places), ...); }, value);
  }
}

// Tensors that arrive as constants are copied, so that a hook can replace them.
template <typename Argument>
using Held =
    std::conditional_t<kHoldsTensors<std::decay_t<Argument>> && std::is_const_v<std::remove_reference_t<Argument>>,
                       std::decay_t<Argument>, Argument&>;

template <typename Module, typename Signature>
class HookedModule;

template <typename Module, typename Result, typename... Arguments>
class HookedModule<Module, Result(Arguments...)> : public Module, public Hookable {
 public:
  template <typename... Options>
  explicit HookedModule(Options&&... options) : Module(std::forward<Options>(options)...) {}

  Result forward(Arguments... arguments) {
    const std::shared_ptr<const Chain> hooks = chain();
    if (!hooks) return Module::forward(std::forward<Arguments>(arguments)...);
    return with_hooks(*hooks, arguments...);
  }

  // A container casts the copy to this type again.
  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device = std::nullopt) const override {
    std::shared_ptr<torch::nn::Module> plain = Module::clone(device);
    if constexpr (std::is_base_of_v<torch::nn::Cloneable<Module>, Module>) {
      return std::make_shared<HookedModule>(std::move(dynamic_cast<Module&>(*plain)));
    } else {
      return plain;
    }
  }

 private:
  Result with_hooks(const Chain& hooks, Held<Arguments>... arguments) {
    Places inputs;
    (find_tensors(arguments, inputs), ...);
    std::optional<std::conditional_t<std::is_void_v<Result>, bool, Result>> result;
    run(hooks, *this, inputs, [&] {
      Places outputs;
      if constexpr (std::is_void_v<Result>) {
        Module::forward(static_cast<Arguments&&>(arguments)...);
      } else {
        find_tensors(result.emplace(Module::forward(static_cast<Arguments&&>(arguments)...)), outputs);
      }
      return outputs;
    });
    if constexpr (!std::is_void_v<Result>) return std::move(*result);
  }
};

template <typename Method>
struct SignatureOf;
template <typename Owner, typename Result, typename... Arguments>
struct SignatureOf<Result (Owner::*)(Arguments...)> : std::type_identity<Result(Arguments...)> {};
template <typename Owner, typename Result, typename... Arguments>
struct SignatureOf<Result (Owner::*)(Arguments...) const> : std::type_identity<Result(Arguments...)> {};

template <typename Module>
struct ImplOf : std::type_identity<Module> {};
template <typename Holder>
  requires requires { typename Holder::ContainedType; }
struct ImplOf<Holder> : std::type_identity<typename Holder::ContainedType> {};

}  // namespace detail

// Stands in for a module holder such as torch::nn::Linear, with the same constructors, members and state keys. A
// `forward` that is overloaded or a template needs its signature named, and default arguments must be spelled out.
template <typename Module,
          typename Signature = typename detail::SignatureOf<decltype(&detail::ImplOf<Module>::type::forward)>::type>
using Hooked = torch::nn::ModuleHolder<detail::HookedModule<typename detail::ImplOf<Module>::type, Signature>>;

}  // namespace headrace::libtorch
