// internal/api_requests.h, internal/api_replies.h and internal/tool_calls.h.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "headrace/internal/api_replies.h"
#include "text.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;
using namespace internal;

void bind_requests(nb::module_& module) {
  nb::class_<Refusal>(module, "Refusal")
      .def(nb::init<int, Text, std::string, std::string>(), "status"_a, "message"_a, "parameter"_a = "", "code"_a = "")
      .def_ro("status", &Refusal::status)
      .def("body", &Refusal::body);
  nb::class_<Caller>(module, "Caller")
      .def(nb::init<Text, std::optional<std::string>, Text, Text>(), "host"_a, "origin"_a.none(), "fetch_site"_a,
           "authorization"_a);
  nb::class_<Access>(module, "Access")
      .def(nb::init<Text, Text, bool>(), "key"_a, "own_host"_a, "is_loopback"_a)
      .def("check", &Access::check, "caller"_a, "needs_key"_a);
  nb::enum_<Endpoint>(module, "Endpoint").value("chat", Endpoint::kChat).value("completions", Endpoint::kCompletions);
  nb::class_<ApiRequest>(module, "ApiRequest")
      .def_ro("endpoint", &ApiRequest::endpoint)
      .def_ro("prompts", &ApiRequest::prompts)
      .def_ro("tools", &ApiRequest::tools)
      .def_ro("choices_per_prompt", &ApiRequest::choices_per_prompt)
      .def_ro("most_new_tokens", &ApiRequest::most_new_tokens)
      .def_ro("temperature", &ApiRequest::temperature)
      .def_ro("top_p", &ApiRequest::top_p)
      .def_ro("top_k", &ApiRequest::top_k)
      .def_ro("seed", &ApiRequest::seed)
      .def_ro("stops", &ApiRequest::stops)
      .def_ro("streams", &ApiRequest::streams);
  module.def("check_model_name", &check_model_name, "name"_a, "served"_a);
  module.def("check_context", &check_context, "request"_a, "prompt_tokens"_a, "context_tokens"_a);
  module.def(
      "parse_api_request",
      [](const nb::bytes& body, Endpoint endpoint, std::string_view served) {
        const std::string_view text(body.c_str(), body.size());
        const nb::gil_scoped_release released;
        return parse_api_request(text, endpoint, served);
      },
      "body"_a, "endpoint"_a, "served"_a);
}

void bind_replies(nb::module_& module) {
  nb::enum_<ToolSyntax>(module, "ToolSyntax").value("marked", ToolSyntax::kMarked).value("bare", ToolSyntax::kBare);
  module.def("tool_syntax_of", &tool_syntax_of, "chat_template"_a);
  module.def("with_calls_shown", &with_calls_shown, "messages"_a, "chat_template"_a);
  module.def("tool_markers", &tool_markers);
  nb::class_<ToolCall>(module, "ToolCall").def(nb::init<std::string, std::string>(), "name"_a, "arguments"_a);
  nb::class_<TokenCounts>(module, "TokenCounts")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t>(), "prompt"_a, "cached"_a, "generated"_a);
  module.def("model_reply", &model_reply, "name"_a, "created"_a);
  module.def("model_list_reply", &model_list_reply, "name"_a, "created"_a);
  nb::class_<ApiReply>(module, "ApiReply")
      .def(nb::init<ApiRequest, std::string, std::string, std::int64_t, std::optional<ToolSyntax>>(), "request"_a,
           "model"_a, "id"_a, "created"_a, "syntax"_a.none())
      .def("add_text", &ApiReply::add_text, "choice"_a, "text"_a)
      .def("add_call", &ApiReply::add_call, "choice"_a, "call"_a)
      .def("finish", &ApiReply::finish, "choice"_a, "ran_out_of_tokens"_a, "counts"_a);
}

}  // namespace

void bind_serving(nb::module_& module) {
  bind_requests(module);
  bind_replies(module);
}

}  // namespace headrace::binding
