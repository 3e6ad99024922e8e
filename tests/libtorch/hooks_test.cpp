#include "models.h"
#include "support/errors.h"

namespace headrace::testing {

class Hooks : public ::testing::Test {
 protected:
  // It logs each of its parts, and throws from the one named.
  hr::Hook logging(const std::string& name, const std::string& failing = "") {
    const auto part = [=, this](const std::string& when) {
      return [=, this](auto&&...) {
        log += when + name + " ";
        if (when == failing) throw std::runtime_error(name + " failed");
      };
    };
    return {part("pre"), part("post"), part("end")};
  }
  std::string log_of_a_call() {
    log.clear();
    model.forward(some_tokens());
    return log;
  }

  Net model{16, 2};
  nn::Module& nested = *model.named_modules("", false)["blocks.1.up"];
  std::string log;
};

TEST_F(Hooks, AreAddedChainedReplacedAndRemoved) {
  const hr::HookId a = hr::add_hook(nested, logging("A"));
  hr::add_hook(nested, logging("B"), true);
  EXPECT_EQ(log_of_a_call(), "preA preB postA postB endB endA ");
  EXPECT_TRUE(hr::remove_hook(nested, a));
  EXPECT_FALSE(hr::remove_hook(nested, a));
  EXPECT_EQ(log_of_a_call(), "preB postB endB ");
  hr::add_hook(nested, logging("C"));
  hr::remove_hooks(model);
  EXPECT_EQ(log_of_a_call(), "preC postC endC ");
  hr::remove_hooks(model, true);
  EXPECT_EQ(log_of_a_call(), "");
  EXPECT_TRUE(throws<ArgumentError>([&] { hr::add_hook(*model.table, {}); }, {"Embedding", "Hooked<"}));
}

TEST_F(Hooks, ReadAndReplaceValues) {
  auto& linear = model.block(1).up;
  const at::Tensor x = torch::randn({3, 16});
  const at::Tensor before = x.clone();
  hr::add_hook(nested, {[](nn::Module&, hr::Tensors in) { in[0] = in[0] + 1; },
                        [](nn::Module&, hr::Tensors out) { out[0] = out[0] * 2; }});
  hr::add_hook(nested,
               {.post_forward = [](nn::Module& own, hr::Tensors out) { out[0] = out[0] - own.as<nn::Linear>()->bias; }},
               true);
  EXPECT_TRUE(agrees(linear(x), 2 * torch::linear(x + 1, linear->weight, linear->bias) - linear->bias));
  EXPECT_TRUE(agrees(x, before, 0));
  EXPECT_TRUE(linear(x).requires_grad());
  hr::add_hook(nested, {.no_grad = true});
  EXPECT_FALSE(linear(x).requires_grad());
  EXPECT_TRUE(at::GradMode::is_enabled());
}

TEST_F(Hooks, CleanUpAfterAnErrorAnywhere) {
  const std::pair<const char*, const char*> cases[] = {{"pre", "preA preB endA "},
                                                       {"post", "preA preB postA postB endB endA "},
                                                       {"end", "preA preB postA postB endB endA "}};
  for (const auto& [failing, expected] : cases) {
    hr::add_hook(nested, logging("A"));
    hr::add_hook(nested, logging("B", failing), true);
    EXPECT_TRUE(throws<std::runtime_error>([&] { log_of_a_call(); }, {"B failed"}));
    EXPECT_EQ(log, expected);
  }
  hr::add_hook(nested, logging("A"));
  hr::add_hook(nested, {.no_grad = true}, true);
  log.clear();
  EXPECT_THROW(model.block(1).up(torch::ones({5})), c10::Error);
  EXPECT_EQ(log, "preA endA ");
  EXPECT_TRUE(at::GradMode::is_enabled());
}

TEST_F(Hooks, ACloneTakesHooksAndHasNoneOfTheOriginals) {
  nn::Sequential chain(hr::Hooked<nn::Linear>(4, 4));
  hr::add_hook(*chain->ptr(0), logging("A"));
  const auto copy = std::dynamic_pointer_cast<nn::SequentialImpl>(chain->clone());
  hr::add_hook(*copy->ptr(0), logging("B"), true);
  const at::Tensor y = copy->forward(torch::ones({4}));
  EXPECT_EQ(log, "preB postB endB ");
  EXPECT_TRUE(agrees(y, chain->forward(torch::ones({4})), 0));
  EXPECT_FALSE(copy->parameters().at(0).is_alias_of(chain->parameters().at(0)));
}

TEST_F(Hooks, MayRemoveThemselves) {
  hr::add_hook(nested, {[](nn::Module& own, hr::Tensors) { hr::remove_hooks(own); }});
  hr::add_hook(nested, logging("A"), true);
  EXPECT_EQ(log_of_a_call(), "preA postA endA ");
  EXPECT_EQ(log_of_a_call(), "");
}

TEST_F(Hooks, SeeTensorsInsideArgumentsAndContainers) {
  hr::Hooked<nn::LSTM> lstm(4, 6);
  const at::Tensor state = torch::ones({1, 1, 6});
  hr::add_hook(*lstm, {[&](nn::Module&, hr::Tensors in) { log += std::to_string(in.size()); },
                       [](nn::Module&, hr::Tensors out) { out[2] = out[2] * 0; }});
  lstm(torch::ones({2, 1, 4}), std::nullopt);
  const auto [output, last] = lstm(torch::ones({2, 1, 4}), std::tuple(state, state));
  EXPECT_EQ(log, "13");
  EXPECT_FALSE(std::get<1>(last).any().item<bool>());

  hr::Hooked<nn::Sequential, at::Tensor(at::Tensor)> chain(hr::Hooked<nn::Linear>(4, 4), nn::Tanh());
  hr::add_hook(*chain, logging("A"));
  hr::add_hook(*chain->ptr(0), logging("B"));
  log.clear();
  chain(torch::ones({4}));
  EXPECT_EQ(log, "preA preB postB endB postA endA ");
  EXPECT_EQ(chain->named_parameters().keys(), (std::vector<std::string>{"0.weight", "0.bias"}));
}

}  // namespace headrace::testing
