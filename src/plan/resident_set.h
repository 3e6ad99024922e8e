// Which panels should stay in one budget, among those of all the models that share it. It moves no bytes itself.
// Not thread-safe.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "plan/budget.h"

namespace headrace {

// Models are ranked, and memory goes to the first. A model overtakes another only if that one was idle through a whole
// pass of its own. So models that take turns keep their places, and their panels are not read over and over.
class ResidentSet {
 public:
  // Both kinds of record belong to the caller, and must stay in place from `add` until `remove`.
  class Model {
   public:
    // Of panels that are in use and not resident, at the last plan.
    std::uint64_t streamed_bytes() const { return streamed_bytes_; }
    std::uint64_t bytes() const { return bytes_; }

   private:
    friend class ResidentSet;
    std::uint64_t panels_ = 0;
    std::uint64_t changes_ = 0;  // Since the last plan.
    std::uint64_t bytes_ = 0;
    std::uint64_t used_bytes_ = 0;  // Since coldness was last judged.
    std::uint64_t streamed_bytes_ = 0;
    std::uint64_t resident_cost_ = 0;
    std::multiset<std::uint64_t> working_bytes_;
    std::uint64_t pass_ = 1;  // A new pass begins when a panel is used a second time.
    std::uint64_t pass_began_ = 0;
    std::uint64_t last_used_ = 0;
    int rank_ = 0;
    bool is_favoured_ = false;
  };

  // Whether a faster tier of memory keeps the panel, and if so whether this one could read it again.
  enum class Elsewhere : std::uint8_t { kNo, kWithoutFile, kWithFile };

  class Item {
   public:
    std::uint64_t bytes = 0;
    std::uint64_t number = 0;  // As in Candidate.
    WeightUse use = WeightUse::kProduct;

    // What the plan wants, whether or not the panel has been read yet.
    bool is_resident() const { return is_resident_; }
    bool is_only_looked_up() const { return coldness_ == kOnlyLookedUp; }

   private:
    friend class ResidentSet;
    Model* model_ = nullptr;
    std::size_t index_ = 0;
    bool is_resident_ = false;
    Elsewhere elsewhere_ = Elsewhere::kNo;
    Coldness coldness_ = 0;
    std::uint64_t uses_ = 0;  // Since coldness was last judged.
    std::uint64_t pass_ = 0;  // In which it was last used.
  };

  // Without `keeps_tables`, panels that are only looked up never stay, even if everything fits.
  ResidentSet(const BudgetSplit& split, bool keeps_tables) : split_(split), keeps_tables_(keeps_tables) {}

  // A new model comes first.
  void add(Model& model);
  void remove(Model& model);
  // A new panel is not resident.
  void add(Model& model, Item& panel);
  void remove(Item& panel);
  // Makes a new panel resident if there is room. That serves until the next plan.
  void offer(Item& panel);
  // For a resident that has no place, and for which none can be found. That too serves until the next plan.
  void demote(Item& panel) { set_resident(panel, false); }
  // A favoured model comes first, and counts as in use.
  void set_favoured(Model& model, bool is_favoured);
  // What all residents cost, and those of the favoured models.
  std::uint64_t resident_cost() const { return resident_cost_; }
  std::uint64_t favoured_cost() const;
  // Whether a new plan could give the model memory that others have now.
  bool outranks_residents(const Model& model) const;
  void set_elsewhere(Item& panel, Elsewhere elsewhere);

  // These are what single operations need beside the ring. Room is left for the largest among the models in use.
  static void add_working_bytes(Model& model, std::uint64_t bytes) { model.working_bytes_.insert(bytes); }
  static void remove_working_bytes(Model& model, std::uint64_t bytes);
  std::uint64_t working_bytes(bool of_idle_models_too) const;
  // The part of the budget that panels cannot have.
  void set_unavailable_bytes(std::uint64_t bytes);
  std::uint64_t unavailable_bytes() const { return unavailable_bytes_; }
  // Whether some panels that are in use are not resident, so that the ring needs its room.
  bool streams() const { return streams_; }

  // A use that begins inside the panel may only continue the last one, and so never begins a pass.
  void note_use(Item& panel, bool from_its_start = true);

  // Whether enough has changed that a new plan is worth its time.
  bool is_stale(const Model& in_use) const;
  // Returns the panels that have become resident, or have stopped being so.
  std::vector<Item*> replan();
  // What all the panels that could be resident would cost, at the last plan.
  std::uint64_t cost_of_all() const { return cost_of_all_; }

 private:
  void begin_pass(Model& model);
  void judge_coldness(Model& model);
  void set_resident(Item& panel, bool resident);

  const BudgetSplit split_;
  const bool keeps_tables_;
  std::vector<Model*> models_;  // By rank.
  std::vector<Item*> panels_;
  std::uint64_t unavailable_bytes_ = 0;
  std::uint64_t resident_cost_ = 0;
  std::uint64_t cost_of_all_ = 0;
  std::uint64_t clock_ = 0;      // Counts uses.
  bool first_is_alone_ = false;  // No other model has been used since the first one's last pass began.
  bool streams_ = false;
  bool is_stale_ = false;
};

}  // namespace headrace
