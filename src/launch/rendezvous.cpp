// What a rank makes of the variables that its launcher has set.
#include <arpa/inet.h>
#include <fmt/format.h>

#include <charconv>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "base/ascii.h"
#include "headrace/error.h"
#include "headrace/internal/joining.h"
#include "headrace/internal/local_rank.h"
#include "headrace/internal/messages.h"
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

// The names under which a launcher describes the job.
struct Launcher {
  const char* marker;  // Set only under this launcher.
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr Launcher kTorchrun{"RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
// Open MPI, MVAPICH, MPICH and Intel MPI, and Slurm's srun when it starts an MPI job.
constexpr Launcher kMpiLaunchers[] = {
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
     "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"PMIX_RANK", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
    {"PMI_RANK", "PMI_RANK", "PMI_SIZE", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"}};

// An MPI launcher counts only if torchrun's variables do not describe another job, such as one of WORLD_SIZE=1.
const Launcher& find_launcher() {
  if (!variable("RANK").empty()) return kTorchrun;
  for (const Launcher& launcher : kMpiLaunchers) {
    const std::string size = variable(launcher.size);
    if (!variable(launcher.marker).empty() && !size.empty() && variable("WORLD_SIZE", size) == size) return launcher;
  }
  return kTorchrun;
}

Rendezvous rendezvous_under(const Launcher& launcher, int usual_port) {
  Rendezvous place;
  place.world_size = number(launcher.size, 1, 1, 1 << 30);
  place.rank = number(launcher.rank, 0, 0, place.world_size - 1);
  place.address = variable("MASTER_ADDR", "127.0.0.1");
  if (place.world_size > 1) place.port = number("MASTER_PORT", usual_port, 1, 65535);
  const std::string size = std::to_string(place.world_size), local_size(trimmed(variable(launcher.local_size)));
  if (&launcher != &kTorchrun) {
    if (place.world_size > 1 && local_size != size && variable("MASTER_ADDR").empty()) {
      throw ArgumentError(
          fmt::format("An MPI launcher has started {} ranks, which may be on several machines, and MASTER_ADDR is not "
                      "set. Set it to rank 0's address, or set WORLD_SIZE=1 for separate runs.",
                      size));
    }
    place.missing_variables = {{"RANK", std::to_string(place.rank)},
                               {"WORLD_SIZE", size},
                               {"LOCAL_RANK", variable(launcher.local_rank, "0")},
                               {"MASTER_ADDR", place.address}};
    if (place.world_size > 1) place.missing_variables["MASTER_PORT"] = std::to_string(place.port);
    // Slurm's variable is not a plain number when there are several machines.
    if (!local_size.empty() && local_size.find_first_not_of("0123456789") == std::string::npos) {
      place.missing_variables["LOCAL_WORLD_SIZE"] = local_size;
    }
  }
  // The first of several machines may be told "localhost", and the others must still reach it.
  place.is_loopback = is_loopback(place.address) && (local_size.empty() || local_size == size);
  place.store_is_reused = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  place.serves = place.rank == 0 && !place.store_is_reused;
  place.prefix = "headrace ";
  place.interface = variable("GLOO_SOCKET_IFNAME", place.is_loopback ? "lo" : "");
  return place;
}

}  // namespace

Rendezvous find_rendezvous(int usual_port) { return rendezvous_under(find_launcher(), usual_port); }

std::optional<int> internal::local_rank() {
  const char* const name = variable("LOCAL_RANK").empty() ? find_launcher().local_rank : "LOCAL_RANK";
  // Some launchers and training scripts write -1 for a process that is no rank.
  const int rank = number(name, -1, -1, 1 << 30);
  return rank < 0 ? std::nullopt : std::optional(rank);
}

Rendezvous find_rendezvous_without_mpi(int usual_port) { return rendezvous_under(kTorchrun, usual_port); }

// torchrun's count of restarts cannot serve as the prefix, since each machine has its own. So rank 0 draws a number.
// Each other rank draws a ticket, and is told the number under that ticket, which no stale key can be mistaken for.
std::string agree_on_prefix(const Rendezvous& place, const RendezvousStore& store, double timeout_seconds) {
  if (!place.store_is_reused) return place.prefix;
  const std::string tickets = place.prefix + "tickets";
  const auto answer = [&](std::int64_t ticket) { return fmt::format("{}answer {}", place.prefix, ticket); };
  const auto receipt = [](const std::string& prefix, int rank) { return fmt::format("{} told {}", prefix, rank); };
  if (place.rank != 0) {
    std::string prefix = store.get(answer(store.add(tickets, 1)));
    store.add(receipt(prefix, place.rank), 1);
    return prefix;
  }
  std::string prefix = fmt::format("{}{}", place.prefix, store.add(place.prefix + "starts", 1));
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(timeout_seconds);
  std::int64_t answered = 0;
  for (int rank = 1; rank < place.world_size; ++rank) {
    while (store.add(receipt(prefix, rank), 0) == 0) {
      if (std::chrono::steady_clock::now() > deadline) {
        throw std::runtime_error(fmt::format("rank {} did not come in time", rank));
      }
      for (const std::int64_t drawn = store.add(tickets, 0); answered < drawn;) store.set(answer(++answered), prefix);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
  return prefix;
}

std::string describe_failure_to_join(const Rendezvous& place, std::string_view cause) {
  return fmt::format(
      "Rank {} cannot join the others at {}:{} ({}). Check the address and the port, and that every rank was started.",
      place.rank, printable(place.address), place.port, cause);
}

}  // namespace headrace
