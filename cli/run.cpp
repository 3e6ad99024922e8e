// `headrace run`: checks its arguments natively, so that a typing error costs milliseconds, and hands over to Python.
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "commands.h"
#include "headrace/dtype.h"
#include "headrace/file_system.h"
#include "headrace/text.h"
#include "interpreter.h"

namespace headrace::cli {
namespace {

// Python gets each option that was given as one "name=value" word, which needs no quoting and no second parser.
[[noreturn]] void run(const CLI::App& command) {
  std::vector<std::string> words;
  for (const CLI::Option* option : command.get_options()) {
    if (option->count() == 0) continue;
    const std::string name = option->get_single_name();
    const std::string value = option->results().back();
    if (name == "budget" || name == "host-budget") parse_size(value, 0);
    if (name == "dtype" || name == "storage-dtype") parse_dtype(value);
    if (name == "io") parse_io_mode(value);
    words.emplace_back(name).append("=").append(value);
  }
  hand_over_to_python("headrace._run", words);
}

}  // namespace

void add_run(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("run", "Generate text with a model, within a memory budget");
  const auto text = [&](const std::string& name, const std::string& type, const std::string& help) {
    return command.add_option(name)->description(help)->type_name(type);
  };
  const auto flag = [&](const std::string& name, const std::string& help) {
    command.add_flag(name)->description(help)->disable_flag_override();
  };
  text("MODEL", "", "A Hub name, a folder or a GGUF file")->required();
  text("--gguf-file", "F", "The GGUF file to run, in that repository or folder");
  CLI::Option* const prompt = text("--prompt", "TEXT", "What to continue or answer; '-' reads standard input");
  text("--prompts", "FILE", "Many prompts, as lines of text or JSON Lines. Prints a line of JSON for each")
      ->excludes(prompt);
  text("--budget", "SIZE", "Memory for weights and the KV cache, such as 200MB or 50% (default: what is free)");
  text("--device", "D", "Where to compute, such as cpu or cuda:1 (default: the accelerator, if there is one)");
  text("--host-budget", "SIZE", "With an accelerator, host memory for the weights that it streams");
  text("--max-new-tokens", "N", "The most tokens to generate (default: 64)")
      ->check(CLI::Range(1, 1'000'000'000).description(""));
  text("--dtype", "T", "What to compute in (default: float32, or on an accelerator the file's)");
  text("--storage-dtype", "T", "What weights rest in, such as fp8 or int4 (default: the file's)");
  text("--io", "MODE", "auto, direct or cached (default: auto)");
  text("--offload-dir", "FOLDER", "Where narrowed weights and the KV cache go when they exceed the budget");
  text("--variant", "V", "Load these weights, such as fp16");
  text("--adapter", "A", "A peft adapter to apply, by Hub name or folder; '' leaves out one beside the weights");
  text("--revision", "R", "The Hub branch, tag or commit");
  text("--temperature", "X", "Sample at this temperature (default: 0, greedy)")
      ->check(CLI::Range(0.0, 100.0).description(""));
  text("--seed", "N", "The seed for sampling")->check(CLI::Range(0LL, 1LL << 62).description(""));
  text("--draft", "D", "What guesses tokens ahead: auto, none, lookup, self or a smaller model (default: auto)");
  flag("--exact", "Do not round activations to 8 bits for quantized weights, which is slower");
  flag("--compile", "Compile the repeated blocks first, which needs a C++ compiler");
  flag("--no-chat-template", "Pass the prompt as it is, even to a chat model");
  flag("--trust-remote-code", "Allow the model's own Python code to run");
  flag("--json", "Print one JSON object: the text, its tokens, the passes and stats");
  command.callback([&command] { run(command); });
}

}  // namespace headrace::cli
