#include "interpreter.h"

#include <unistd.h>

#include <filesystem>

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

void hand_over_to_python(const std::string& module, const std::vector<std::string>& arguments) {
  std::error_code unreadable;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", unreadable).parent_path();
  for (const std::filesystem::path& interpreter : {folder / "python3", folder / "python", {"python3"}, {"python"}}) {
    std::vector<const char*> words{interpreter.c_str(), "-c", kBootstrap, module.c_str()};
    for (const std::string& argument : arguments) words.push_back(argument.c_str());
    words.push_back(nullptr);
    ::execvp(interpreter.c_str(), const_cast<char* const*>(words.data()));
  }
  throw HeadraceError("This command needs Python, and there is none in " + folder.string() +
                      " or on PATH. Install headrace with pip, and run the program from that environment.");
}

}  // namespace headrace::cli
