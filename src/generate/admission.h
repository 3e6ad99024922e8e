// Which of the waiting requests begin now.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "headrace/internal/scheduler.h"

namespace headrace::detail {

// A request's place in a batch.
struct Applicant {
  const internal::Request* request = nullptr;
  std::int64_t cached = 0;  // Of its prompt's tokens.
};

// Whether the request may join those that are running. It may always run alone.
bool may_join(const internal::Request& request, std::span<const Applicant> running, const internal::PassLimits& limits);

}  // namespace headrace::detail
