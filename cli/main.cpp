#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>
#include <sstream>
#include <string>

#include "commands.h"
#include "headrace/error.h"
#include "headrace/text.h"
#include "headrace/version.h"

namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

int report(const std::string& message, int status) {
  std::istringstream lines("headrace: " + message);
  for (std::string line; std::getline(lines, line);) std::fprintf(stderr, "%s\n", headrace::printable(line).c_str());
  return status;
}

int dispatch(int argc, char** argv) {
  CLI::App app("Load, run and train models that are larger than memory.", "headrace");
  app.set_version_flag("--version", "headrace " + std::string(headrace::version()));
  app.require_subcommand(0, 1);
  headrace::cli::add_chat(app);
  headrace::cli::add_run(app);
  headrace::cli::add_serve(app);
  headrace::cli::add_exec(app);
  headrace::cli::add_inspect(app);
  headrace::cli::add_plan(app);
  headrace::cli::add_convert(app);
  headrace::cli::add_launch(app);
  headrace::cli::add_doctor(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::RuntimeError& failure) {
    return failure.get_exit_code();
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    const std::string command = chosen.empty() ? "headrace" : "headrace " + chosen.front()->get_name();
    return report(std::string(error.what()) + ". See '" + command + " --help'.", kBadUsage);
  }
  if (!app.get_subcommands().empty()) return 0;
  std::fputs(app.help().c_str(), stderr);
  return kBadUsage;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return dispatch(argc, argv);
  } catch (const headrace::ArgumentError& error) {
    return report(error.what(), kBadUsage);
  } catch (const std::exception& error) {
    return report(error.what(), kFailure);
  }
}
