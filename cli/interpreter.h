#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace headrace::cli {

// The folder of this program, with links resolved. It is empty if /proc is not mounted.
std::filesystem::path program_folder();

// The Python beside this program, which is the environment that headrace was installed in, or else the one on
// PATH. Throws HeadraceError.
std::string find_interpreter();

// Replaces this process with `python -m module arguments…`. Throws HeadraceError.
[[noreturn]] void hand_over_to_python(const std::string& module, const std::vector<std::string>& arguments);

}  // namespace headrace::cli
