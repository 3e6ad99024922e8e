// `headrace run`, `chat` and `serve`. They check their arguments natively, so that a typing error costs milliseconds,
// and hand over to Python.
#include <cstdlib>
#include <string>
#include <vector>

#include "commands.h"
#include "headrace/dtype.h"
#include "headrace/file_system.h"
#include "headrace/internal/text_stream.h"
#include "headrace/text.h"
#include "interpreter.h"

namespace headrace::cli {
namespace {

constexpr int kLargestCount = 1'000'000'000;

// Python gets each value that was given as one "name=value" word, which needs no quoting and no second parser.
[[noreturn]] void hand_over(const CLI::App& command) {
  std::vector<std::string> words;
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_single_name();
    for (const std::string& value : option->results()) {
      if (name == "budget" || name == "host-budget") parse_size(value, 0);
      if (name == "max-body-size") parse_size(value);
      if (name == "dtype" || name == "storage-dtype") parse_dtype(value);
      if (name == "io") parse_io_mode(value);
      if (name == "stop") {
        [[maybe_unused]] const internal::TextStream checked({value});
      }
      if (name == "api-key") {  // Other users can read a process's arguments, but not its environment.
        ::setenv("HEADRACE_API_KEY", value.c_str(), 1);
      } else {
        words.emplace_back(name).append("=").append(value);
      }
    }
  }
  // In bfloat16 PyTorch keeps most of a megabyte for each shape of product, 1,024 by default, and every length of
  // prompt brings new shapes.
  for (const char* const cache : {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"}) ::setenv(cache, "64", 0);
  hand_over_to_python("headrace.commands." + command.get_name(), words);
}

CLI::Option* text(CLI::App& command, const std::string& name, const std::string& type, const std::string& help) {
  return command.add_option(name)->description(help)->type_name(type);
}

void repeated(CLI::App& command, const std::string& name, const std::string& type, const std::string& help) {
  text(command, name, type, help + "; may be repeated")->take_all();
}

template <typename Number>
void number(CLI::App& command, const std::string& name, const std::string& help, Number least, Number most) {
  text(command, name, std::is_integral_v<Number> ? "N" : "X", help)->check(CLI::Range(least, most).description(""));
}

void flag(CLI::App& command, const std::string& name, const std::string& help) {
  command.add_flag(name)->description(help)->disable_flag_override();
}

// With the options that all three have.
CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& help,
                      const std::string& usual_length) {
  CLI::App& command = *app.add_subcommand(name, help);
  text(command, "MODEL", "", "A Hub name, a folder or a GGUF file")->required();
  text(command, "--gguf-file", "F", "The GGUF file to run, in that repository or folder");
  text(command, "--budget", "SIZE",
       "Memory for weights and the KV cache, such as 200MB or 50% (default: what is free)");
  text(command, "--device", "D", "Where to compute, such as cpu or cuda:1 (default: the accelerator, if there is one)");
  text(command, "--host-budget", "SIZE", "With an accelerator, host memory for the weights that it streams");
  text(command, "--dtype", "T", "What to compute in (default: float32, or on an accelerator the file's)");
  text(command, "--storage-dtype", "T", "What weights rest in, such as fp8 or int4 (default: the file's)");
  text(command, "--io", "MODE", "auto, direct or cached (default: auto)");
  text(command, "--offload-dir", "FOLDER", "Where narrowed weights and the KV cache go when they exceed the budget");
  text(command, "--variant", "V", "Load these weights, such as fp16");
  text(command, "--adapter", "A",
       "A peft adapter to apply, by Hub name or folder; '' leaves out one beside the weights");
  text(command, "--revision", "R", "The Hub branch, tag or commit");
  text(command, "--system", "TEXT", "The system prompt, for a chat that has none");
  number(command, "--max-new-tokens", "The most tokens to generate (default: " + usual_length + ")", 1, kLargestCount);
  number(command, "--temperature", "Sample at this temperature (default: 0, greedy)", 0.0, 100.0);
  number(command, "--top-p", "Sample among the likeliest tokens whose chances add up to this", 0.0, 1.0);
  number(command, "--top-k", "Sample among so many of the likeliest tokens; 0 is all", 0, kLargestCount);
  number(command, "--seed", "The seed for sampling", 0LL, 1LL << 62);
  repeated(command, "--stop", "TEXT", "End before this text");
  text(command, "--draft", "D",
       "What guesses tokens ahead: auto, none, lookup, self or a smaller model (default: auto)");
  flag(command, "--exact", "Do not round activations to 8 bits for quantized weights, which is slower");
  flag(command, "--compile", "Compile the repeated blocks first, which needs a C++ compiler");
  flag(command, "--trust-remote-code", "Allow the model's own Python code to run");
  command.callback([&command] { hand_over(command); });
  return command;
}

}  // namespace

void add_chat(CLI::App& app) {
  CLI::App& command = add_command(app, "chat", "Talk with a model, within a memory budget", "what the context holds");
  text(command, "--prompt", "TEXT", "The first message");
  repeated(command, "--image", "FILE", "A picture that goes with the first message");
}

void add_run(CLI::App& app) {
  CLI::App& command = add_command(app, "run", "Answer or continue one prompt, or a file of them", "64");
  CLI::Option* const prompt = text(command, "--prompt", "TEXT", "What to continue or answer; '-' reads standard input");
  text(command, "--prompts", "FILE", "Many prompts, as lines of text or JSON Lines. Prints a line of JSON for each")
      ->excludes(prompt);
  repeated(command, "--image", "FILE", "A picture for a vision-language model");
  flag(command, "--no-chat-template", "Pass the prompt as it is, even to a chat model");
  command.get_option("--no-chat-template")->excludes("--system");
  flag(command, "--json", "Print one JSON object: the text, its tokens, the passes and stats");
}

void add_serve(CLI::App& app) {
  CLI::App& command = add_command(app, "serve", "Serve a model with OpenAI's API", "up to half the context");
  text(command, "--host", "ADDRESS", "Where to listen (default: 127.0.0.1, which only this machine reaches)");
  number(command, "--port", "The port; 0 takes a free one (default: 8000)", 0, 65535);
  text(command, "--api-key", "KEY", "The key that clients must send. HEADRACE_API_KEY sets it too");
  number(command, "--context", "The most tokens in a prompt and its answer (default: the model's limit)", 2,
         kLargestCount);
  number(command, "--max-queue", "The most answers that may be running or waiting (default: 128)", 1, kLargestCount);
  text(command, "--max-body-size", "SIZE", "The largest request (default: 4MB)");
}

}  // namespace headrace::cli
