// What a rank makes of the variables that its launcher has set.
#include <arpa/inet.h>
#include <fmt/format.h>

#include <charconv>
#include <cstdlib>

#include "base/ascii.h"
#include "headrace/error.h"
#include "headrace/launch.h"
#include "headrace/text.h"

namespace headrace {
namespace {

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* const value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

int number(const char* name, int otherwise, int least, int most) {
  const std::string text(trimmed(variable(name, std::to_string(otherwise))));
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= least && value <= most) return value;
  throw ArgumentError(
      fmt::format("{} is {}. Set it to a number from {} to {}, or start the job with 'headrace launch'.", name,
                  in_quotes(text), least, most));
}

bool is_loopback(const std::string& address) {
  in_addr parsed{};
  return address == "localhost" ||
         (inet_pton(AF_INET, address.c_str(), &parsed) == 1 && ntohl(parsed.s_addr) >> 24 == IN_LOOPBACKNET);
}

}  // namespace

Rendezvous find_rendezvous(int usual_port) {
  Rendezvous place;
  place.world_size = number("WORLD_SIZE", 1, 1, 1 << 30);
  place.rank = number("RANK", 0, 0, place.world_size - 1);
  place.address = variable("MASTER_ADDR", "127.0.0.1");
  if (place.world_size > 1) place.port = number("MASTER_PORT", usual_port, 1, 65535);
  place.is_loopback = is_loopback(place.address);
  // torchrun keeps the store itself, also when it starts the ranks again.
  place.serves = place.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  place.prefix = "headrace " + variable("TORCHELASTIC_RESTART_COUNT");
  place.interface = variable("GLOO_SOCKET_IFNAME", place.is_loopback ? "lo" : "");
  return place;
}

std::string describe_failure_to_join(const Rendezvous& place, std::string_view cause) {
  return fmt::format(
      "Rank {} cannot join the others at {}:{} ({}). Check the address and the port, and that every rank was started.",
      place.rank, printable(place.address), place.port, cause);
}

}  // namespace headrace
