// `headrace doctor`. Its checks need PyTorch, so it hands over to Python.
#include "commands.h"
#include "interpreter.h"

namespace headrace::cli {

void add_doctor(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("doctor", "Check each accelerator, and print what a bug report should carry");
  const CLI::Option* const json =
      command.add_flag("--json")->description("Print one JSON object")->disable_flag_override();
  command.callback([json] {
    hand_over_to_python("headrace._doctor",
                        json->count() > 0 ? std::vector<std::string>{"json"} : std::vector<std::string>{});
  });
}

}  // namespace headrace::cli
