// Small models with random weights. tests/python/test_cpp.py has the same ones.
#pragma once

#include <gtest/gtest.h>
#include <headrace/libtorch.h>
#include <torch/nn.h>

namespace headrace::testing {

namespace hr = headrace::libtorch;
namespace nn = torch::nn;

struct Block : nn::Module {
  explicit Block(std::int64_t width)
      : norm(register_module("norm", nn::LayerNorm(std::vector{width}))),
        up(register_module("up", hr::Hooked<nn::Linear>(width, 2 * width))),
        down(register_module("down", nn::Linear(2 * width, width))),
        gain(register_buffer("gain", torch::rand({width}))) {}
  at::Tensor forward(const at::Tensor& x) { return x + down(torch::gelu(up(norm(x)))) * gain; }

  nn::LayerNorm norm;
  hr::Hooked<nn::Linear> up;
  nn::Linear down;
  at::Tensor gain;
};

// Its output layer is its embedding table.
struct Net : nn::Module {
  explicit Net(std::int64_t width = 128, std::int64_t depth = 4)
      : table(register_module("table", nn::Embedding(nn::EmbeddingOptions(300, width).padding_idx(0)))),
        blocks(register_module("blocks", nn::ModuleList())),
        seen(register_buffer("seen", torch::tensor(7))) {
    for (std::int64_t i = 0; i < depth; ++i) blocks->push_back(std::make_shared<Block>(width));
    register_module("head", std::make_shared<nn::Module>())->register_parameter("weight", table->weight);
  }
  Block& block(std::size_t index) { return blocks->at<Block>(index); }
  at::Tensor forward(const at::Tensor& tokens) {
    at::Tensor x = table(tokens);
    for (std::size_t i = 0; i < blocks->size(); ++i) x = block(i).forward(x);
    return torch::linear(x, table->weight);
  }
  at::Tensor loss(const at::Tensor& tokens) { return forward(tokens).tanh().square().mean(); }

  nn::Embedding table;
  nn::ModuleList blocks;
  at::Tensor seen;
};

inline std::shared_ptr<Net> seeded_net() {
  at::manual_seed(0);
  return std::make_shared<Net>();
}

inline std::shared_ptr<Net> empty_net() {
  return hr::init_empty_weights([] { return std::make_shared<Net>(); });
}

inline at::Tensor some_tokens(std::int64_t length = 7) {
  return torch::arange(2 * length).mul(37).remainder(300).view({2, -1});
}

inline ::testing::AssertionResult agrees(const at::Tensor& actual, const at::Tensor& expected,
                                         double tolerance = 1e-5) {
  if (actual.sizes() != expected.sizes() || actual.scalar_type() != expected.scalar_type()) {
    return ::testing::AssertionFailure() << actual.scalar_type() << actual.sizes() << " is not "
                                         << expected.scalar_type() << expected.sizes();
  }
  const at::Tensor wanted = expected.detach().clone().to(at::kDouble);
  const auto error = (actual.detach().clone().to(at::kDouble) - wanted).norm().item<double>();
  if (error <= tolerance * wanted.norm().item<double>()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << " in " << wanted.norm().item<double>();
}

inline void expect_same_weights(const nn::Module& actual, const nn::Module& expected, double tolerance = 0) {
  const auto own = actual.named_parameters();
  for (const auto& item : expected.named_parameters())
    EXPECT_TRUE(agrees(own[item.key()], item.value(), tolerance)) << item.key();
  const auto buffers = actual.named_buffers();
  for (const auto& item : expected.named_buffers())
    EXPECT_TRUE(agrees(buffers[item.key()], item.value(), tolerance)) << item.key();
}

}  // namespace headrace::testing
