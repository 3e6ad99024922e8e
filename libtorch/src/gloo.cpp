#include "gloo.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "convert.h"
#include "headrace/error.h"
#include "headrace/internal/joining.h"
#include "headrace/internal/messages.h"
#include "headrace/text.h"

namespace headrace::libtorch {
namespace {

// Left to itself, the store would listen on every interface.
int listen_on_loopback(const Rendezvous& place) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(place.port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  inet_pton(AF_INET, place.address.c_str(), &address.sin_addr);
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  if (listener >= 0 && setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
      bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
      listen(listener, SOMAXCONN) == 0) {
    return listener;
  }
  const int error = errno;
  close(listener);
  throw std::system_error(error, std::generic_category());
}

RendezvousStore as_rendezvous_store(c10d::Store& store) {
  return {[&store](const std::string& key, std::int64_t amount) { return store.add(key, amount); },
          [&store](const std::string& key, const std::string& value) { store.set(key, value); },
          [&store](const std::string& key) { return store.get_to_str(key); }};
}

void await_everyone(c10d::Store& store, const Rendezvous& place) {
  std::vector<std::string> keys;
  keys.reserve(place.world_size);
  for (int rank = 0; rank < place.world_size; ++rank) keys.push_back(c10::str("rank ", rank));
  store.set(keys[place.rank], std::string("here"));
  try {
    store.wait(keys);
  } catch (const c10::Error&) {
    std::erase_if(keys, [&](const std::string& key) { return store.check({key}); });
    throw std::runtime_error(c10::Join(", ", keys) + " did not come in time");
  }
}

// One Gloo group, whose own thread moves the bytes.
class Connection {
 public:
  using Wait = std::function<std::optional<Collective::Silence>()>;

  Connection(const c10::intrusive_ptr<c10d::Store>& store, const Rendezvous& place, std::chrono::milliseconds timeout)
      : timeout_(timeout), received_(place.world_size), sent_(place.world_size) {
    const auto options = c10d::ProcessGroupGloo::Options::create(timeout);
    std::istringstream interfaces(place.interface);
    for (std::string name; std::getline(interfaces, name, ',');) {
      options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(name));
    }
    if (options->devices.empty()) options->devices.push_back(c10d::ProcessGroupGloo::createDefaultDevice());
    group_ = c10::make_intrusive<c10d::ProcessGroupGloo>(store, place.rank, place.world_size, options);
  }

  // Each transfer is waited for by itself, so that a failure names its rank.
  Wait start(std::span<const Collective::Send> sends, std::span<const Collective::Receive> receives) {
    int peer = 0;
    std::vector<std::pair<int, c10::intrusive_ptr<c10d::Work>>> works;
    const auto begin = [&](auto transfers, auto method, std::vector<int>& tags) {
      for (const auto& each : transfers) {
        peer = each.rank;
        std::vector memory{tensor_on({const_cast<std::byte*>(each.bytes.data()), each.bytes.size()}, at::kByte, {})};
        tags[peer] = (tags[peer] + 1) % kTags;
        works.emplace_back(peer, (*group_.*method)(memory, peer, tags[peer]));
      }
    };
    try {
      begin(receives, &c10d::Backend::recv, received_);
      begin(sends, &c10d::Backend::send, sent_);
    } catch (const std::exception& error) {
      return [silence = silence_of(peer, error)] { return std::optional(silence); };
    }
    return [works = std::move(works), timeout = timeout_]() -> std::optional<Collective::Silence> {
      for (const auto& [rank, work] : works) {
        try {
          work->wait(timeout);
        } catch (const std::exception& error) {
          return silence_of(rank, error);
        }
      }
      return std::nullopt;
    };
  }

 private:
  static constexpr int kTags = 1 << 30;

  static Collective::Silence silence_of(int rank, const std::exception& error) {
    return {rank, std::strstr(error.what(), "Timed out") != nullptr};
  }

  std::chrono::milliseconds timeout_;
  // The tag of the last transfer from each rank, and to it.
  std::vector<int> received_;
  std::vector<int> sent_;
  c10::intrusive_ptr<c10d::Backend> group_;
};

class GlooCollective final : public Collective {
 public:
  GlooCollective(const Rendezvous& place, std::chrono::milliseconds timeout)
      : rank_(place.rank), size_(place.world_size) {
    c10d::TCPStoreOptions serving{static_cast<std::uint16_t>(place.port), place.serves, place.world_size, false,
                                  timeout};
    if (place.serves && place.is_loopback) serving.masterListenFd = listen_on_loopback(place);
    const auto shared = c10::make_intrusive<c10d::TCPStore>(place.address, serving);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        agree_on_prefix(place, as_rendezvous_store(*shared), std::chrono::duration<double>(timeout).count()), shared);
    await_everyone(*store, place);
    foreground_ =
        std::make_unique<Connection>(c10::make_intrusive<c10d::PrefixStore>("foreground", store), place, timeout);
    background_ =
        std::make_unique<Connection>(c10::make_intrusive<c10d::PrefixStore>("background", store), place, timeout);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::optional<Silence> exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    return foreground_->start(sends, receives)();
  }
  Connection::Wait start_exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    return background_->start(sends, receives);
  }

 private:
  int rank_;
  int size_;
  // They are two, so that a round's short messages do not wait behind parameters and gradients.
  std::unique_ptr<Connection> foreground_;
  std::unique_ptr<Connection> background_;
};

std::shared_ptr<Collective> join() {
  const Rendezvous place = find_rendezvous();
  if (place.world_size == 1) return nullptr;
  const std::chrono::duration<double> timeout(rank_timeout_seconds());
  try {
    return std::make_shared<GlooCollective>(place, std::chrono::ceil<std::chrono::milliseconds>(timeout));
  } catch (const std::exception& error) {
    throw HeadraceError(describe_failure_to_join(place, describe(error)));
  }
}

}  // namespace

const std::shared_ptr<Ranks>& the_ranks() {
  // Never destroyed: sharded tensors may outlive any static object.
  static const auto& ranks = *new std::shared_ptr<Ranks>(std::make_shared<Ranks>(join()));
  return ranks;
}

}  // namespace headrace::libtorch
