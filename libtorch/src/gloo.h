// Joining the other ranks, over Gloo.
#pragma once

#include <memory>

#include "headrace/ranks.h"

namespace headrace::libtorch {

// The first call is collective. All of a process's trainers share the result, so that they cannot block each other.
const std::shared_ptr<Ranks>& the_ranks();

}  // namespace headrace::libtorch
