#include "interpreter.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <sstream>

#include "headrace/error.h"

namespace headrace::cli {
namespace {

// Given to `python -c`. It keeps the working folder off the module path, so that a file there cannot stand in for a
// package, and explains a missing installation without a traceback.
constexpr const char* kBootstrap = R"(
import sys
if sys.path[0] == "":
    del sys.path[0]
import importlib.util, runpy
for package in ("headrace", "torch"):
    if importlib.util.find_spec(package) is None:
        sys.exit(f"headrace: {sys.executable} has no '{package}' package. Install headrace into it with pip.")
runpy.run_module(sys.argv.pop(1), run_name="__main__")
)";

[[noreturn]] void refuse_to_run(const std::string& interpreter, int error) {
  throw HeadraceError("Cannot run " + interpreter + ": " + std::strerror(error) + ". Install Python again.");
}

[[noreturn]] void report_early_end() {
  throw HeadraceError("The Python process that this command needs has ended early. Any message of its is above.");
}

}  // namespace

std::filesystem::path program_folder() {
  std::error_code unreadable;
  return std::filesystem::read_symlink("/proc/self/exe", unreadable).parent_path();
}

std::string find_interpreter() {
  const std::filesystem::path beside = program_folder();
  std::vector<std::filesystem::path> folders{beside};
  const char* const path = std::getenv("PATH");
  std::istringstream entries(path == nullptr ? "" : path);
  for (std::string entry; std::getline(entries, entry, ':');) folders.emplace_back(entry.empty() ? "." : entry);
  for (const std::filesystem::path& folder : folders) {
    for (const char* name : {"python3", "python"}) {
      if (::access((folder / name).c_str(), X_OK) == 0) return folder / name;
    }
  }
  throw HeadraceError("This command needs Python, and there is none in " + beside.string() +
                      " or on PATH. Install headrace with pip, and run the program from that environment.");
}

void hand_over_to_python(const std::string& module, const std::vector<std::string>& arguments) {
  const std::string interpreter = find_interpreter();
  std::vector<const char*> words{interpreter.c_str(), "-c", kBootstrap, module.c_str()};
  for (const std::string& argument : arguments) words.push_back(argument.c_str());
  words.push_back(nullptr);
  ::execv(interpreter.c_str(), const_cast<char* const*>(words.data()));
  refuse_to_run(interpreter, errno);
}

PythonChild::PythonChild(const std::string& module) {
  const std::string interpreter = find_interpreter();
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) refuse_to_run(interpreter, errno);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO}) ::posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  const char* words[] = {interpreter.c_str(), "-c", kBootstrap, module.c_str(), nullptr};
  const int error = ::posix_spawn(&process_, words[0], &actions, nullptr, const_cast<char* const*>(words), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  socket_ = error == 0 ? ::fdopen(ends[0], "r") : nullptr;
  if (socket_ != nullptr) return;
  ::close(ends[0]);
  refuse_to_run(interpreter, error == 0 ? ENOMEM : error);
}

PythonChild::~PythonChild() {
  std::fclose(socket_);
  ::waitpid(process_, nullptr, 0);
}

void PythonChild::write(std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::send(::fileno(socket_), text.data(), text.size(), MSG_NOSIGNAL);
    if (count <= 0) report_early_end();
    text.remove_prefix(static_cast<std::size_t>(count));
  }
}

std::string PythonChild::read_line() {
  std::string line;
  for (int c = std::fgetc(socket_); c != '\n'; c = std::fgetc(socket_)) {
    if (c == EOF) report_early_end();
    line += static_cast<char>(c);
  }
  return line;
}

void PythonChild::read(std::span<std::byte> bytes) {
  if (std::fread(bytes.data(), 1, bytes.size(), socket_) != bytes.size()) report_early_end();
}

}  // namespace headrace::cli
