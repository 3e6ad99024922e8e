// The program's subcommands. Each function adds its arguments and its action to the parser. An action
// reports failure by throwing; to exit with a status and no message, it throws CLI::RuntimeError.
#pragma once

#include <CLI/App.hpp>
#include <string>

namespace headrace::cli {

// All words from the first that is no option, or from a `--`, are left for the command's `remaining()`.
inline CLI::App* leave_rest_of_words(CLI::App& command, const std::string& name) {
  // CLI11 would hand what follows `--` back to the parent, unless a positional is still open. This one takes no word.
  command.add_option(name)
      ->description("With its own arguments after it")
      ->type_name("")
      ->check([](const std::string&) { return std::string("It takes none."); });
  return command.validate_positionals()->prefix_command();
}

void add_chat(CLI::App& app);
void add_run(CLI::App& app);
void add_serve(CLI::App& app);
void add_inspect(CLI::App& app);
void add_plan(CLI::App& app);
void add_launch(CLI::App& app);
void add_exec(CLI::App& app);
void add_convert(CLI::App& app);
void add_doctor(CLI::App& app);

}  // namespace headrace::cli
