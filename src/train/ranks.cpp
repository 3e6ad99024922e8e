#include "headrace/ranks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>

#include "base/ascii.h"
#include "headrace/error.h"
#include "headrace/internal/shared_memory.h"
#include "headrace/text.h"
#include "io/timeline_span.h"
#include "train/exchange_queue.h"
#include "train/unit_table.h"

namespace headrace {
namespace {

// A text that is equal for processes that see the same kernel and process numbers. It is empty if that is unknown.
std::string machine_name() {
  const char* const allowed = std::getenv("HEADRACE_SHARED_MEMORY");
  std::string boot;
  std::error_code error;
  const std::filesystem::path processes = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  const bool known = !error && std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return known && (allowed == nullptr || std::string_view(allowed) != "0") ? boot + processes.string() : "";
}

// A front end's exception may begin with a traceback.
std::string last_line(std::string_view text) {
  text = trimmed(text);
  return printable(text.substr(text.rfind('\n') + 1).substr(0, 1000));
}

template <typename Transfer>
std::vector<Transfer> without_empty(std::vector<Transfer> transfers) {
  std::erase_if(transfers, [](const Transfer& transfer) { return transfer.bytes.empty(); });
  return transfers;
}

}  // namespace

double rank_timeout_seconds() {
  const char* const text = std::getenv("HEADRACE_TIMEOUT");
  if (text == nullptr) return 1800;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end == '\0' && seconds > 0 && seconds < 1e9) return seconds;
  throw ArgumentError(fmt::format("HEADRACE_TIMEOUT is {}. Give a number of seconds.", in_quotes(text)));
}

Ranks::Ranks(std::shared_ptr<Collective> collective)
    : collective_(std::move(collective)),
      rank_(collective_ ? collective_->rank() : 0),
      size_(collective_ ? collective_->size() : 1),
      protocol_(rank_, size_),
      units_(std::make_unique<detail::UnitTable>()),
      open_(std::make_unique<detail::ExchangeQueue>()) {
  shares_memory_ = size_ == 1 || can_share_memory();
  if (const auto wait = size_ > 1 ? collective_->start_exchange({}, {}) : nullptr) overlaps_ = !wait();
}

Ranks::~Ranks() = default;

bool Ranks::can_share_memory() {
  const std::vector<std::string> machines = share(machine_name());
  if (machines[0].empty() || std::count(machines.begin(), machines.end(), machines[0]) < size_) return false;
  try {
    shared_slices(std::vector<std::int64_t>(size_, 1), DType::kU8);
  } catch (const HeadraceError&) {
    if (is_broken_) throw;
    return false;
  }
  return true;
}

void Ranks::refuse_silence(const Collective::Silence& silence) {
  is_broken_ = true;
  failure_ = fmt::format(
      "Rank {} {}, and rank {} was waiting for it. Look for its own error, or for code that only some ranks run. "
      "HEADRACE_TIMEOUT sets how many seconds to wait.",
      silence.rank, silence.timed_out ? fmt::format("has not answered for {:g} s", rank_timeout_seconds()) : "is gone",
      rank_);
  throw HeadraceError(failure_);
}

void Ranks::exchange(const Transfers& transfers) {
  const auto sends = without_empty(transfers.sends);
  const auto receives = without_empty(transfers.receives);
  if (!sends.empty() || !receives.empty()) {
    const TimelineSpan span("exchange", "other ranks");
    if (const auto silence = collective_->exchange(sends, receives)) refuse_silence(*silence);
  }
  for (const auto& finish : transfers.afterwards) finish();
}

std::vector<std::byte> Ranks::all_gather(std::span<const std::byte> own) {
  std::vector<std::byte> all(size_ * own.size());
  Transfers transfers;
  for (int rank = 0; rank < size_; ++rank) {
    const auto place = std::span(all).subspan(rank * own.size(), own.size());
    if (rank == rank_) {
      std::copy(own.begin(), own.end(), place.begin());
    } else {
      transfers.sends.push_back({rank, own});
      transfers.receives.push_back({rank, place});
    }
  }
  exchange(transfers);
  return all;
}

std::vector<std::string> Ranks::share(std::string_view text) {
  std::vector<std::uint64_t> lengths(size_, text.size());
  const std::vector<std::byte> told = all_gather(std::as_bytes(std::span(lengths).first(1)));
  std::memcpy(lengths.data(), told.data(), told.size());
  std::string padded(text);
  padded.resize(*std::max_element(lengths.begin(), lengths.end()));
  const std::vector<std::byte> all = all_gather(std::as_bytes(std::span(padded)));
  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_ && !all.empty(); ++rank) {
    texts[rank].assign(reinterpret_cast<const char*>(&all[rank * padded.size()]), lengths[rank]);
  }
  return texts;
}

double Ranks::sum(double value) {
  const std::vector<std::byte> all = all_gather(std::as_bytes(std::span(&value, 1)));
  double total = 0;
  for (int rank = 0; rank < size_; ++rank) {
    std::memcpy(&value, &all[rank * sizeof value], sizeof value);
    total += value;
  }
  return total;
}

void Ranks::broadcast(std::span<std::byte> bytes, int source) {
  owned_range({}, source, size_);
  Transfers transfers;
  if (rank_ != source) transfers.receives.push_back({source, bytes});
  for (int rank = 0; rank < size_ && rank_ == source; ++rank) {
    if (rank != source) transfers.sends.push_back({rank, bytes});
  }
  exchange(transfers);
}

std::vector<Slice> Ranks::shared_slices(std::span<const std::int64_t> sizes, DType dtype) {
  if (sizes.size() != static_cast<std::size_t>(size_)) throw ArgumentError("Give the size of each rank's slice.");
  if (size_ == 1) return {Slice::in_memory(dtype, sizes[0])};
  std::shared_ptr<SharedMemory> own;
  together([&] { own = std::make_shared<SharedMemory>(sizes[rank_] * element_bytes(dtype)); });
  const std::vector<std::string> addresses = share(own->address());
  std::vector<Slice> slices;
  together([&] {
    for (int rank = 0; rank < size_; ++rank) {
      const auto memory =
          rank == rank_ ? own : std::make_shared<SharedMemory>(addresses[rank], sizes[rank] * element_bytes(dtype));
      slices.push_back({dtype, sizes[rank], {memory, memory->bytes().data()}});
    }
  });
  own->stop_offering();
  return slices;
}

void Ranks::together(const std::function<void()>& action, const std::string& call) {
  std::exception_ptr failure;
  std::string message;
  try {
    action();
  } catch (const std::exception& error) {
    if (is_broken_) throw;
    failure = std::current_exception();
    message = " " + last_line(error.what());
  }
  if (!call.empty()) meet(call);
  const std::vector<std::string> messages = share(message);
  if (failure) std::rethrow_exception(failure);
  for (int rank = 0; rank < size_; ++rank) {
    if (messages[rank].empty()) continue;
    throw CheckpointError(fmt::format("Rank {} failed, so rank {} cannot go on.{}", rank, rank_, messages[rank]));
  }
}

void Ranks::pause() {
  protocol_.note_pause();
  release();
}

void Ranks::wait(Waiting waiting, const std::string& call) {
  pause();
  while (!round(waiting, call, {}).may_go_on) {
  }
  end_exchanges();
}

void Ranks::wait_before_backward() {
  while (!round(Waiting::kForward, "", {}).may_go_on) {
  }
}

void Ranks::meet_urgently(const std::string& call) {
  pause();
  while (!round(Waiting::kCollective, call, {}, Urgency::kUrgent).may_go_on) {
  }
  end_exchanges();
}

void Ranks::meet_or_give_way(const std::string& call, const std::function<bool()>& give_way) {
  pause();
  for (;;) {
    const Round decided = round(Waiting::kCollective, call, {}, Urgency::kGivingWay);
    if (decided.may_go_on) return end_exchanges();
    if (decided.is_urged && !give_way()) return meet(call);
  }
}

std::size_t Ranks::add(const std::shared_ptr<Unit>& unit, std::int64_t values, const std::string& description) {
  meet("sharding " + description);
  units_->add(unit, values);
  return protocol_.add_unit(values);
}

bool Ranks::lacks_upcoming() const {
  return std::ranges::any_of(protocol_.upcoming_units(gather_bucket),
                             [&](std::size_t number) { return units_->is_missing(number); });
}

bool Ranks::is_ready(std::size_t unit) const { return units_->is_here(unit) && !(overlaps_ && lacks_upcoming()); }

void Ranks::gather(std::size_t unit) {
  if (!overlaps_) {
    release();
    std::vector<std::size_t> wanted = protocol_.expected_units(gather_bucket);
    wanted.push_back(unit);
    round(Waiting::kNothing, "", wanted);
  } else if (!units_->is_held(unit) || lacks_upcoming()) {
    fetch_ahead(unit);
  }
  while (units_->is_arriving(unit)) end_oldest_exchange();
  if (!units_->is_here(unit)) {
    throw HeadraceError(
        fmt::format("Rank {} uses a model that another rank has deleted. Keep it on every rank.", rank_));
  }
}

// It is called when less than one bucket is left ahead, and asks for two, so that a round fetches about one.
void Ranks::fetch_ahead(std::size_t unit) {
  constexpr std::int64_t kAll = std::numeric_limits<std::int64_t>::max();
  std::vector<std::size_t> wanted = protocol_.upcoming_units(2 * std::min(gather_bucket, kAll / 2));
  const auto is_held = [&](std::size_t number) { return units_->is_held(number); };
  // Keeping the unit that is needed again soonest saves a second gather of a tied embedding, often the largest of all.
  const std::vector<std::size_t> all = protocol_.upcoming_units(kAll);
  const auto soonest = std::find_if(all.begin() + std::ssize(wanted), all.end(), is_held);
  if (soonest != all.end()) wanted.push_back(*soonest);
  wanted.push_back(unit);
  units_->release_all_but(wanted);
  // Wrong guesses give their memory back before more is asked for.
  while (units_->awaits_unwanted()) end_oldest_exchange();
  std::erase_if(wanted, is_held);
  if (wanted.empty()) return;
  round(Waiting::kNothing, "", wanted);
  for (const std::size_t number : wanted) {
    if (!is_held(number)) units_->note_refused(number);
  }
}

void Ranks::note_gathered(std::size_t unit) {
  units_->note_here(unit);
  ++gathered_count_;
}

void Ranks::release() { units_->release_all_but({}); }

void Ranks::reduce(std::size_t unit) {
  reduced_values_ += units_->values(unit);
  reductions_.push_back(unit);
  ++reduced_count_;
  // A job of one rank sends no messages, so it gains nothing by collecting gradients first.
  if (size_ == 1 || reduced_values_ >= reduce_bucket) round(Waiting::kNothing, "", {});
}

void Ranks::cancel_reduction(std::size_t unit) {
  std::erase(reductions_, unit);
  if (!is_broken_) end_exchanges();
}

void Ranks::flush() {
  round(Waiting::kNothing, "", {});
  end_exchanges();
}

Round Ranks::round(Waiting waiting, const std::string& call, std::span<const std::size_t> gathers, Urgency urgency) {
  if (is_broken_) throw HeadraceError(failure_);
  reduced_values_ = 0;
  // No unit may be deleted between this rank's message and its transfers.
  std::vector<std::shared_ptr<Unit>> alive;
  std::vector<std::size_t> deleted;
  for (std::size_t number = 0; number < units_->size(); ++number) {
    if (!alive.emplace_back(units_->find(number))) deleted.push_back(number);
  }
  Round decided = protocol_.decide(
      all_gather(protocol_.post(waiting, call, gathers, std::exchange(reductions_, {}), deleted, urgency)));
  if (overlaps_) {
    // Each gather is an exchange of its own, so that a use waits for no unit that comes after it.
    for (const Round::Exchange& gather : decided.gathers) begin_exchange({&gather, 1}, {});
    if (!decided.reductions.empty()) begin_exchange({}, decided.reductions);
    while (open_->backlog_values() - gather_bucket > reduce_bucket) end_oldest_exchange();
  } else {
    begin_exchange(decided.gathers, decided.reductions);
  }
  return decided;
}

void Ranks::begin_exchange(std::span<const Round::Exchange> gathers, std::span<const Round::Exchange> reductions) {
  detail::OpenExchange begun;
  bool may_lag = true;
  const auto serve = [&](const Round::Exchange& exchange, auto method, bool arrives) {
    const std::shared_ptr<Unit> unit = units_->find(exchange.unit);
    if (!unit) {
      throw HeadraceError(
          fmt::format("Another rank uses a model that rank {} has deleted. Keep it on every rank.", rank_));
    }
    (*unit.*method)(exchange.ranks, begun.transfers);
    begun.authors.resize(begun.transfers.afterwards.size(), unit);
    may_lag = may_lag && unit->overlaps();
    if (arrives) begun.arrival = exchange.unit;
    begun.other_values += arrives ? 0 : units_->values(exchange.unit);
  };
  const auto serve_all = [&] {
    for (const Round::Exchange& gather : gathers) {
      serve(gather, &Unit::serve_gather, std::ranges::binary_search(gather.ranks, rank_));
    }
    for (const Round::Exchange& reduction : reductions) serve(reduction, &Unit::serve_reduction, false);
  };
  if (!overlaps_) {
    serve_all();
    return exchange(begun.transfers);
  }
  breaking_on_failure([&] {
    serve_all();
    const auto sends = without_empty(begun.transfers.sends);
    const auto receives = without_empty(begun.transfers.receives);
    if (begun.arrival) units_->note_arriving(*begun.arrival);
    // It joins the queue first, so that its memory outlasts the transfers of a start that fails half way.
    detail::OpenExchange& open = open_->push(std::move(begun));
    if (!sends.empty() || !receives.empty()) open.wait = collective_->start_exchange(sends, receives);
  });
  if (!may_lag) end_exchanges();
}

// The other ranks have begun their transfers, so after a failure here the later ones would pair up wrongly.
void Ranks::breaking_on_failure(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    is_broken_ = true;
    failure_ = fmt::format("Rank {} has failed in the middle of an exchange ({}). Start the job again.", rank_,
                           last_line(error.what()));
    throw;
  }
}

// An exchange that fails stays in the queue, since the connection may still write to its memory.
void Ranks::end_oldest_exchange() {
  if (is_broken_) throw HeadraceError(failure_);
  if (const auto& wait = open_->oldest().wait) {
    const TimelineSpan span("exchange", "other ranks");
    std::optional<Collective::Silence> silence;
    breaking_on_failure([&] { silence = wait(); });
    if (silence) refuse_silence(*silence);
  }
  const detail::OpenExchange ended = open_->pop();
  const bool is_unwanted = ended.arrival && !units_->end_arrival(*ended.arrival);
  ended.conclude();
  if (is_unwanted) units_->drop(*ended.arrival);
}

void Ranks::end_exchanges() {
  while (!open_->empty()) end_oldest_exchange();
}

}  // namespace headrace
