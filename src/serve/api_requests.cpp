#include "headrace/internal/api_requests.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>

#include "headrace/text.h"
#include "serve/messages.h"

namespace headrace::internal {
namespace {

using detail::OrderedJson;
using detail::refuse_unsupported;
using detail::refuse_value;
using detail::Refused;

constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t kMostChoices = 128;
constexpr std::size_t kMostStops = 16;
constexpr std::size_t kLongestStopBytes = 1024;

bool is_integer(const OrderedJson& value) {
  return value.is_number_integer() && (!value.is_number_unsigned() || value.get<std::uint64_t>() <= kLargest);
}

// An object's members. Null counts as absent, and `finish` refuses those that nothing has asked for.
class Parameters {
 public:
  explicit Parameters(const OrderedJson& object, std::string prefix = "")
      : object_(object), prefix_(std::move(prefix)) {}

  const OrderedJson& take(const std::string& name) {
    taken_.insert(name);
    return detail::field(object_, name);
  }

  std::optional<std::int64_t> integer(const std::string& name, std::int64_t least, std::int64_t most) {
    const OrderedJson& value = take(name);
    if (value.is_null()) return std::nullopt;
    if (is_integer(value) && value.get<std::int64_t>() >= least && value.get<std::int64_t>() <= most) {
      return value.get<std::int64_t>();
    }
    refuse_value(prefix_ + name, value, fmt::format("a whole number from {} to {}", least, most));
  }

  std::optional<double> number(const std::string& name, double most) {
    const OrderedJson& value = take(name);
    if (value.is_null()) return std::nullopt;
    if (value.is_number() && value.get<double>() >= 0 && value.get<double>() <= most) return value.get<double>();
    refuse_value(prefix_ + name, value, fmt::format("a number from 0 to {}", most));
  }

  bool flag(const std::string& name, bool usual) {
    const OrderedJson& value = take(name);
    if (!value.is_null() && !value.is_boolean()) refuse_value(prefix_ + name, value, "true or false");
    return value.is_null() ? usual : value.get<bool>();
  }

  // For a parameter that is supported only with the value at which it does nothing.
  void only(const std::string& name, const OrderedJson& idle) {
    const OrderedJson& value = take(name);
    if (!value.is_null() && value != idle) refuse_unsupported(prefix_ + name, "Leave it out.");
  }

  void finish() const {
    for (const auto& [name, value] : object_.items()) {
      if (value.is_null() || taken_.contains(name)) continue;
      throw Refused({400, fmt::format("This server has no parameter {}. Leave it out.", in_quotes(prefix_ + name)),
                     prefix_ + name, "unsupported_parameter"});
    }
  }

 private:
  const OrderedJson& object_;
  std::string prefix_;
  std::set<std::string> taken_;
};

std::optional<std::vector<std::string>> stops_of(const OrderedJson& stop) {
  if (stop.is_null()) return std::nullopt;
  const OrderedJson list = stop.is_array() ? stop : OrderedJson::array({stop});
  const auto is_good = [](const OrderedJson& each) {
    const auto* const text = each.get_ptr<const std::string*>();
    return text != nullptr && !text->empty() && text->size() <= kLongestStopBytes;
  };
  if (list.size() > kMostStops || !std::all_of(list.begin(), list.end(), is_good)) {
    refuse_value("stop", stop,
                 fmt::format("a string of 1 to {} bytes, or up to {} such", kLongestStopBytes, kMostStops));
  }
  return list.get<std::vector<std::string>>();
}

void read_sampling(Parameters& given, ApiRequest& request) {
  request.choices_per_prompt = given.integer("n", 1, kMostChoices).value_or(1);
  request.most_new_tokens = given.integer("max_tokens", 1, kLargest);
  request.temperature = given.number("temperature", 2);
  request.top_p = given.number("top_p", 1);
  request.top_k = given.integer("top_k", 0, std::numeric_limits<std::int32_t>::max());
  request.seed = given.integer("seed", std::numeric_limits<std::int64_t>::min(), kLargest);
  request.stops = stops_of(given.take("stop"));
  given.only("frequency_penalty", 0);
  given.only("presence_penalty", 0);
  given.only("logit_bias", OrderedJson::object());
}

void read_streaming(Parameters& given, ApiRequest& request) {
  request.streams = given.flag("stream", false);
  const OrderedJson& options = given.take("stream_options");
  if (options.is_null()) return;
  if (!options.is_object() || !request.streams)
    refuse_value("stream_options", options, "an object, with 'stream' true");
  Parameters inner(options, "stream_options.");
  request.streams_usage = inner.flag("include_usage", false);
  inner.take("include_obfuscation");
  inner.finish();
}

void read_chat(Parameters& given, ApiRequest& request) {
  request.prompts = {detail::text_of(detail::template_messages(given.take("messages")))};
  if (const auto count = given.integer("max_completion_tokens", 1, kLargest)) request.most_new_tokens = count;
  const OrderedJson& tools = given.take("tools");
  const OrderedJson& choice = given.take("tool_choice");
  if (!tools.is_null()) detail::check_tools(tools);
  if (!choice.is_null() && choice != "auto" && choice != "none") {
    refuse_unsupported("tool_choice", "Nothing here forces a model to call a tool, so give 'auto' or 'none'.");
  }
  if (!tools.empty() && choice != "none") request.tools = detail::text_of(tools);
  request.allows_several_calls = given.flag("parallel_tool_calls", true);
  given.only("logprobs", false);
  given.only("top_logprobs", 0);
  given.only("modalities", OrderedJson::array({"text"}));
  given.only("response_format", {{"type", "text"}});
  // These concern billing, storage or speed at OpenAI, and never the answer.
  for (const char* name : {"metadata", "prediction", "prompt_cache_key", "prompt_cache_options",
                           "prompt_cache_retention", "safety_identifier", "service_tier", "store"}) {
    given.take(name);
  }
}

void read_completions(Parameters& given, ApiRequest& request) {
  const auto is_prompt = [](const OrderedJson& each) {
    return each.is_string() || (each.is_array() && !each.empty() && std::all_of(each.begin(), each.end(), is_integer));
  };
  const OrderedJson& prompt = given.take("prompt");
  if (is_prompt(prompt)) {
    request.prompts = {detail::text_of(prompt)};
  } else if (prompt.is_array() && !prompt.empty() && std::all_of(prompt.begin(), prompt.end(), is_prompt)) {
    for (const OrderedJson& each : prompt) request.prompts.push_back(detail::text_of(each));
  } else {
    refuse_value("prompt", prompt, "a string, a list of token ids, or a list of those");
  }
  given.only("best_of", request.choices_per_prompt);
  given.only("echo", false);
  given.only("logprobs", nullptr);
  given.only("suffix", "");
}

ApiRequest read_request(std::string_view body, Endpoint endpoint, std::string_view served) {
  const OrderedJson object = detail::parse_untrusted(body);
  if (!object.is_object()) {
    throw Refused(
        {400, "The body is not a JSON object in UTF-8, at most 64 deep and of at most 1,024 keys each. Correct it.", "",
         "invalid_json"});
  }
  Parameters given(object);
  const OrderedJson& model = given.take("model");
  if (!model.is_string()) refuse_value("model", model, "the name that /v1/models lists");
  if (const auto refusal = check_model_name(model.get<std::string>(), served)) throw Refused(*refusal);
  ApiRequest request;
  request.endpoint = endpoint;
  read_sampling(given, request);
  read_streaming(given, request);
  (endpoint == Endpoint::kChat ? read_chat : read_completions)(given, request);
  given.take("user");
  given.finish();
  return request;
}

}  // namespace

std::string Refusal::body() const {
  const auto or_null = [](const std::string& text) { return text.empty() ? OrderedJson() : OrderedJson(text); };
  const char* const type = status >= 500   ? "server_error"
                           : status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  return detail::text_of(
      {{"error", {{"message", message}, {"type", type}, {"param", or_null(parameter)}, {"code", or_null(code)}}}});
}

std::optional<Refusal> check_model_name(std::string_view name, std::string_view served) {
  if (name == served || (!name.empty() && name == served.substr(served.rfind('/') + 1))) return std::nullopt;
  return Refusal{404, fmt::format("This server has no model {}. Ask for {}.", in_quotes(name), in_quotes(served)),
                 "model", "model_not_found"};
}

std::variant<ApiRequest, Refusal> parse_api_request(std::string_view body, Endpoint endpoint, std::string_view served) {
  try {
    return read_request(body, endpoint, served);
  } catch (const Refused& refused) {
    return refused.refusal;
  }
}

std::optional<Refusal> check_context(const ApiRequest& request, std::int64_t prompt_tokens,
                                     std::int64_t context_tokens) {
  if (request.most_new_tokens.value_or(1) <= context_tokens - prompt_tokens) return std::nullopt;
  const std::string more =
      request.most_new_tokens ? fmt::format(", with {} more to generate", format_count(*request.most_new_tokens)) : "";
  return Refusal{400,
                 fmt::format("The maximum context length is {} tokens, and the prompt has at least {}{}. Ask for less.",
                             format_count(context_tokens), format_count(prompt_tokens), more),
                 request.endpoint == Endpoint::kChat ? "messages" : "prompt", "context_length_exceeded"};
}

}  // namespace headrace::internal
