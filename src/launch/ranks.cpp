// What each rank is told about the job.
#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>

#include "base/parallel.h"
#include "headrace/error.h"
#include "headrace/launch.h"
#include "io/descriptor.h"

namespace headrace {
namespace {

constexpr int kUsualPort = 29500;
constexpr int kMostRanksPerMachine = 4096;

int free_port() {
  const Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  const bool found =
      socket && ::bind(socket.get(), generic, size) == 0 && ::getsockname(socket.get(), generic, &size) == 0;
  return found ? ntohs(address.sin_port) : kUsualPort;
}

void check(const Job& job) {
  if (job.machines < 1 || job.ranks_per_machine < 1 || job.ranks_per_machine > kMostRanksPerMachine ||
      job.machines > (1 << 30) / job.ranks_per_machine) {
    throw ArgumentError(fmt::format("A job cannot have {} machines of {} processes. Use from 1 to {} on each.",
                                    job.machines, job.ranks_per_machine, kMostRanksPerMachine));
  }
  if (job.machine_rank < 0 || job.machine_rank >= job.machines) {
    throw ArgumentError(
        fmt::format("There is no machine {} among {}. Number them from 0.", job.machine_rank, job.machines));
  }
  if (job.main_port < 0 || job.main_port > 65535) {
    throw ArgumentError(fmt::format("{} is not a port. Use one from 1 to 65535.", job.main_port));
  }
}

}  // namespace

std::vector<RankProcess> plan_ranks(const Job& job, const std::vector<std::string>& command) {
  check(job);
  const int port = job.main_port != 0 ? job.main_port : job.machines == 1 ? free_port() : kUsualPort;
  std::map<std::string, std::string> common{{"MASTER_ADDR", job.main_address}};
  const auto set = [&](const char* name, int value) { common[name] = std::to_string(value); };
  set("MASTER_PORT", port);
  set("WORLD_SIZE", job.machines * job.ranks_per_machine);
  for (const char* name : {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"}) set(name, job.ranks_per_machine);
  for (const char* name : {"GROUP_RANK", "CROSS_RANK"}) set(name, job.machine_rank);
  for (const char* name : {"GROUP_WORLD_SIZE", "CROSS_SIZE"}) set(name, job.machines);
  if (std::getenv("OMP_NUM_THREADS") == nullptr)
    set("OMP_NUM_THREADS", std::max(1, usable_cores() / job.ranks_per_machine));
  // Gloo would otherwise listen on the address that the host's name resolves to.
  if (job.machines == 1 && std::getenv("GLOO_SOCKET_IFNAME") == nullptr) common["GLOO_SOCKET_IFNAME"] = "lo";

  std::vector<RankProcess> ranks;
  for (int local = 0; local < job.ranks_per_machine; ++local) {
    const int rank = job.machine_rank * job.ranks_per_machine + local;
    set("RANK", rank);
    set("LOCAL_RANK", local);
    ranks.push_back({rank, command, common});
  }
  return ranks;
}

}  // namespace headrace
