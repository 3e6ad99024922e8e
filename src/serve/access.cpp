#include <arpa/inet.h>

#include "base/ascii.h"
#include "headrace/internal/api_requests.h"

namespace headrace::internal {
namespace {

bool equal_in_constant_time(std::string_view guess, std::string_view secret) {
  volatile unsigned difference = guess.size() == secret.size() ? 0 : 1;
  for (std::size_t i = 0; i < guess.size(); ++i) {
    difference = difference | static_cast<unsigned char>(guess[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

// A page can reach loopback under its own domain's name, by changing what that resolves to. It cannot use an address.
bool is_beyond_dns(const std::string& host, const std::string& own_host) {
  const bool is_v6 = host.starts_with('[');
  const std::string name = lower_case(is_v6 ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':')));
  in6_addr address{};
  return name.empty() || name == "localhost" || name == lower_case(own_host) ||
         ::inet_pton(is_v6 ? AF_INET6 : AF_INET, name.c_str(), &address) == 1;
}

}  // namespace

std::optional<Refusal> Access::check(const Caller& caller, bool needs_key) const {
  if (caller.origin || !(caller.fetch_site.empty() || caller.fetch_site == "none")) {
    return Refusal{403, "Web pages may not call this server. Call it from a program, with no Origin header.", "",
                   "origin_not_allowed"};
  }
  if (is_loopback && key.empty() && !is_beyond_dns(caller.host, own_host)) {
    return Refusal{403,
                   "This server answers only as localhost or by its address. For a proxy, start it with --api-key.", "",
                   "host_not_allowed"};
  }
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view given = caller.authorization;
  if (!needs_key || key.empty()) return std::nullopt;
  if (lower_case(given.substr(0, kScheme.size())) == kScheme &&
      equal_in_constant_time(given.substr(kScheme.size()), key)) {
    return std::nullopt;
  }
  return Refusal{401, "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.", "",
                 "invalid_api_key"};
}

}  // namespace headrace::internal
