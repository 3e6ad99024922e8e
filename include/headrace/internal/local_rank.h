#pragma once

#include <optional>

namespace headrace::internal {

// This process's number among the ranks on its machine, if a launcher has given it one. Throws ArgumentError.
std::optional<int> local_rank();

}  // namespace headrace::internal
