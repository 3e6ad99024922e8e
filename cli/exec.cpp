// `headrace exec`: becomes any command, in an environment in which Python programs stream their models.
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

#include "commands.h"
#include "headrace/dtype.h"
#include "headrace/error.h"
#include "headrace/file_system.h"
#include "headrace/internal/paths.h"
#include "headrace/storage.h"
#include "headrace/text.h"
#include "interpreter.h"

namespace headrace::cli {
namespace {

// The statuses of shells and of env(1).
constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

// The folder of the sitecustomize.py that Python is to run as it starts.
std::string site_folder() {
  std::string folder = program_folder().parent_path() / "share/headrace/site";
  if (::access((folder + "/sitecustomize.py").c_str(), R_OK) != 0) {
    throw HeadraceError(fmt::format("{} lacks sitecustomize.py, which comes with this program. Install headrace again.",
                                    in_quotes(folder)));
  }
  if (folder.find(':') != std::string::npos) {
    throw HeadraceError(
        fmt::format("PYTHONPATH cannot hold {}, since it has a colon. Install headrace elsewhere.", in_quotes(folder)));
  }
  return folder;
}

// Python reads these variables in headrace/enabling/entry.py. One that is not given keeps what it has inherited.
void export_options(const CLI::App& command) {
  const auto given = [&](const char* flag) {
    const CLI::Option* const option = command.get_option(flag);
    return option->count() > 0 ? &option->results().back() : nullptr;
  };
  if (const std::string* const budget = given("--budget")) {
    parse_size(*budget, 0);
    ::setenv("HEADRACE_ENABLE_BUDGET", budget->c_str(), 1);
  }
  if (const std::string* const io = given("--io")) {
    parse_io_mode(*io);
    ::setenv("HEADRACE_ENABLE_IO", io->c_str(), 1);
  }
  if (const std::string* const dtype = given("--storage-dtype")) {
    check_storage_dtype(parse_dtype(*dtype));
    ::setenv("HEADRACE_ENABLE_STORAGE_DTYPE", dtype->c_str(), 1);
  }
  if (const std::string* const folder = given("--offload-dir")) {
    ::setenv("HEADRACE_ENABLE_OFFLOAD_DIR", std::filesystem::absolute(expand_home(*folder) / "").c_str(), 1);
  }
  const char* const others = std::getenv("PYTHONPATH");
  const bool has_others = others != nullptr && *others != '\0';
  ::setenv("PYTHONPATH", (site_folder() + (has_others ? std::string(":") + others : "")).c_str(), 1);
}

// The command takes this process's place, so signals reach it and its status is the process's.
[[noreturn]] void exec(const CLI::App& command) {
  std::vector<std::string> words = command.remaining();
  if (!words.empty() && words.front() == "--") words.erase(words.begin());
  if (words.empty()) throw ArgumentError("There is nothing to run. Name a command after the options.");
  if (words.front().starts_with('-')) {
    throw ArgumentError(fmt::format("{} is not an option of exec. See 'headrace exec --help'.", in_quotes(words[0])));
  }
  export_options(command);
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  ::execvp(pointers[0], pointers.data());
  const int error = errno;
  fmt::print(stderr, "headrace: {} cannot be run: {}. {}\n", in_quotes(words[0]), std::strerror(error),
             words[0].ends_with(".py") ? "Put 'python' before a script." : "Check the name, and PATH.");
  std::exit(error == ENOENT ? kNotFound : kCannotRun);
}

}  // namespace

void add_exec(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("exec", "Run any command, and stream the models that its Python code loads");
  leave_rest_of_words(command, "COMMAND");
  const auto text = [&](const std::string& name, const std::string& type, const std::string& help) {
    command.add_option(name)->description(help)->type_name(type);
  };
  text("--budget", "SIZE", "Memory for the weights of each process, such as 8GB or 25% (default: what is free)");
  text("--io", "MODE", "auto, direct or cached (default: auto)");
  text("--storage-dtype", "T", "What weights rest in, such as fp8 or int4 (default: the file's)");
  text("--offload-dir", "FOLDER", "Where narrowed weights and training state go when they exceed the budget");
  command.callback([&command] { exec(command); });
}

}  // namespace headrace::cli
