// `headrace doctor`. Its checks of accelerators need PyTorch, so it hands over to Python.
#include "commands.h"
#include "interpreter.h"

namespace headrace::cli {

void add_doctor(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("doctor", "Measure this machine, and print what a bug report should carry");
  const CLI::Option* const folder =
      command.add_option("FOLDER")->description("Where the models are (default: the Hub's cache)")->type_name("");
  const CLI::Option* const json =
      command.add_flag("--json")->description("Print one JSON object")->disable_flag_override();
  command.callback([folder, json] {
    std::vector<std::string> words;
    if (folder->count() > 0) words.push_back("FOLDER=" + folder->results().back());
    if (json->count() > 0) words.emplace_back("json=true");
    hand_over_to_python("headrace.commands.doctor", words);
  });
}

}  // namespace headrace::cli
