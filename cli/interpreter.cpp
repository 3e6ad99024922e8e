#include "interpreter.h"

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
  throw HeadraceError("Cannot run " + interpreter + ": " + std::strerror(errno) + ". Install Python again.");
}

}  // namespace headrace::cli
