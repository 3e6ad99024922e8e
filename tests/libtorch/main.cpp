// Runs the tests, or with a command plays the C++ side of one in tests/python/test_cpp.py.
#include <iostream>

#include "models.h"

namespace headrace::testing {
namespace {

using Words = std::vector<std::string>;

// SOURCE DEST
void edit_command(const Words& words) {
  const auto model = empty_net();
  for (const std::string& name : hr::load(*model, words[0], {.variant = "half", .dtype = at::kBFloat16}).extra) {
    std::cout << name << '\n';
  }
  const at::NoGradGuard no_graph;
  model->table->weight.mul_(2);
  model->seen.add_(1);
  hr::save(*model, words[1], {.max_shard_size = "200KB"});
}

// PACKAGE CHECKPOINT INPUTS DEST
void region_command(const Words& words) {
  const hr::CompiledRegion region(words[0]);
  const auto model = empty_net();
  hr::stream(*model, words[1], {.budget = "600KB"});
  hr::StateDict values = hr::load_state_dict(words[2]);
  for (auto& [name, x] : values) {
    for (const auto& block : *model->blocks) x = region.run(*block, {x}).at(0);
  }
  hr::save_state_dict(values, words[3]);
  std::cout << hr::stats(*model).peak_bytes << '\n';
}

// PACKAGE ROWS. The region gets the left half of a matrix of ones, which is then printed with the result.
void window_command(const Words& words) {
  const at::Tensor matrix = torch::ones({std::stoll(words[1]), 8});
  const at::Tensor result = hr::CompiledRegion(words[0]).run(nn::Module(), {matrix.slice(1, 0, 4)}).at(0);
  std::cout << result.sum().item<float>() << ' ' << matrix.sum().item<float>() << '\n';
}

// FOLDER CONFIG STEPS [BUDGET]. The batches are indexed by micro-step, then by sample.
void train_command(const Words& words) {
  const std::filesystem::path folder = words[0];
  const auto model = empty_net();
  hr::TrainOptions options;
  if (words.size() > 3) options = {words[3], folder / "offload"};
  options.budget ? hr::stream(*model, folder / "start", {.budget = options.budget})
                 : hr::load(*model, folder / "start");
  hr::Trainer trainer = hr::initialize(*model, words[1], options);
  trainer.load_checkpoint(folder / "run");
  const at::Tensor batches = hr::load_state_dict(folder / "batches").at("tokens");
  for (std::int64_t step = 2 * trainer.global_steps(); step < 2 * std::stoll(words[2]); ++step) {
    trainer.backward(model->loss(batches[step].chunk(trainer.world_size())[trainer.rank()]));
    trainer.step();
  }
  trainer.save_checkpoint(folder / "run");
  hr::save(*model, folder / "end");
  // One rank goes on alone, and the others serve it.
  if (trainer.rank() == 0) std::cout << model->loss(batches[0]).item<float>() << '\n';
}

// The first layer of a GPT-2's first block, whose matrix is [inputs, outputs].
struct FirstLayer : nn::Module {
  at::Tensor forward(const at::Tensor& x) const { return torch::addmm(bias, x, weight); }

  at::Tensor weight = register_parameter("weight", torch::empty({256, 768}));
  at::Tensor bias = register_parameter("bias", torch::empty({768}));
};

// FILE INPUTS DEST. That layer's outputs from a GGUF file: streamed exactly, streamed with rounding, and loaded.
void gguf_command(const Words& words) {
  const at::Tensor x = hr::load_state_dict(words[1]).at("x");
  const hr::Rename rename = [](const std::string& name) {
    return name.starts_with("transformer.h.0.attn.c_attn.") ? name.substr(name.rfind('.') + 1) : "";
  };
  hr::StateDict outputs;
  for (const std::string way : {"exact", "rounded", "loaded"}) {
    const auto model = std::make_shared<FirstLayer>();
    way == "loaded" ? hr::load(*model, words[0], {.rename = rename})
                    : hr::stream(*model, words[0], {.budget = "100KB", .rename = rename, .exact = way == "exact"});
    outputs[way + " with gradients"] = model->forward(x).detach();
    const at::NoGradGuard no_graph;
    outputs[way] = model->forward(x);
  }
  hr::save_state_dict(outputs, words[2]);
}

const std::map<std::string, std::function<void(const Words&)>> kCommands{
    {"copy", [](const Words& words) { hr::save_state_dict(hr::load_state_dict(words[0]), words[1]); }},
    {"stream", [](const Words& words) { hr::stream(*empty_net(), words[0], {.budget = words[1]}); }},
    {"edit", edit_command},
    {"gguf", gguf_command},
    {"region", region_command},
    {"window", window_command},
    {"train", train_command}};

}  // namespace
}  // namespace headrace::testing

int main(int argc, char** argv) try {
  ::testing::InitGoogleTest(&argc, argv);
  if (argc == 1) return RUN_ALL_TESTS();
  headrace::testing::kCommands.at(argv[1])({argv + 2, argv + argc});
} catch (const headrace::HeadraceError& error) {
  std::cerr << error.what() << '\n';
  return 3;
}
