#pragma once

#include <sys/types.h>

#include <cstdio>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::cli {

// The folder of this program, with links resolved. It is empty if /proc is not mounted.
std::filesystem::path program_folder();

// The Python beside this program, which is the environment that headrace was installed in, or else the one on
// PATH. Throws HeadraceError.
std::string find_interpreter();

// Replaces this process with `python -m module arguments…`. Throws HeadraceError.
[[noreturn]] void hand_over_to_python(const std::string& module, const std::vector<std::string>& arguments);

// Runs `python -m module`, and talks with it through its standard input and output. It is to end when its input does.
// Everything but the destructor throws HeadraceError.
class PythonChild {
 public:
  explicit PythonChild(const std::string& module);
  PythonChild(const PythonChild&) = delete;
  ~PythonChild();

  void write(std::string_view text);
  std::string read_line();
  void read(std::span<std::byte> bytes);

 private:
  pid_t process_ = -1;
  std::FILE* socket_ = nullptr;
};

}  // namespace headrace::cli
