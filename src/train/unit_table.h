// The units that the ranks have registered, and which of them this rank holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "headrace/internal/transfers.h"

namespace headrace::detail {

// It does not keep the units alive. Each is known by its number, which counts from 0.
class UnitTable {
 public:
  void add(const std::shared_ptr<Unit>& unit, std::int64_t values) { entries_.push_back({unit, values}); }
  std::size_t size() const { return entries_.size(); }
  // It is null if this rank has deleted the unit.
  std::shared_ptr<Unit> find(std::size_t number) const { return entries_.at(number).unit.lock(); }
  std::int64_t values(std::size_t number) const { return entries_.at(number).values; }

  bool is_here(std::size_t number) const { return entries_.at(number).is_here; }
  bool is_arriving(std::size_t number) const { return entries_.at(number).is_arriving; }
  // Whether it is here, or will be without another round.
  bool is_held(std::size_t number) const;
  // Whether it is not held, and a round could bring it.
  bool is_missing(std::size_t number) const { return !is_held(number) && !entries_[number].is_refused; }
  // Whether a unit that has been released is still on its way.
  bool awaits_unwanted() const;

  void note_here(std::size_t number) { entries_.at(number).is_here = true; }
  void note_arriving(std::size_t number) { entries_.at(number).is_arriving = true; }
  // Returns false if the unit was released on its way, and so should be dropped.
  bool end_arrival(std::size_t number);
  // A round has not brought the unit, because some rank has deleted it.
  void note_refused(std::size_t number) { entries_.at(number).is_refused = true; }

  void drop(std::size_t number);
  // Those on their way are only marked as unwanted, which a later call that keeps them undoes.
  void release_all_but(std::span<const std::size_t> kept);

 private:
  struct Entry {
    std::weak_ptr<Unit> unit;
    std::int64_t values = 0;
    bool is_here = false;
    bool is_arriving = false;
    bool is_unwanted = false;
    bool is_refused = false;
  };

  std::vector<Entry> entries_;
};

}  // namespace headrace::detail
