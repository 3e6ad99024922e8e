// The program's subcommands, one file each. Each function adds its arguments and its action to the parser. An action
// reports failure by throwing; to exit with a status and no message, it throws CLI::RuntimeError.
#pragma once

#include <CLI/App.hpp>

namespace headrace::cli {

void add_run(CLI::App& app);
void add_inspect(CLI::App& app);
void add_plan(CLI::App& app);
void add_launch(CLI::App& app);
void add_exec(CLI::App& app);
void add_convert(CLI::App& app);
void add_doctor(CLI::App& app);

}  // namespace headrace::cli
