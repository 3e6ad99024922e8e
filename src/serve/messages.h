// A chat request's messages and tools, as chat templates take them. These functions throw Refused.
#pragma once

#include <exception>
#include <string>

#include "headrace/internal/api_requests.h"
#include "serve/json.h"

namespace headrace::detail {

struct Refused : std::exception {
  explicit Refused(internal::Refusal reason) : refusal(std::move(reason)) {}
  internal::Refusal refusal;
};

// `wanted` completes "It must be".
[[noreturn]] void refuse_value(const std::string& parameter, const OrderedJson& value, std::string_view wanted);
[[noreturn]] void refuse_unsupported(const std::string& parameter, std::string_view remedy);

// Each content becomes one text, and each call's arguments an object.
OrderedJson template_messages(const OrderedJson& messages);
void check_tools(const OrderedJson& tools);

}  // namespace headrace::detail
