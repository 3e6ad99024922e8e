#include "plan/resident_set.h"

#include <algorithm>
#include <utility>

namespace headrace {
namespace {

// How often a model's panels are used is judged after this many times all their bytes have been used.
constexpr std::uint64_t kPassesPerJudgement = 3;

}  // namespace

void ResidentSet::add(Model& model) {
  model.last_used_ = ++clock_;
  models_.insert(models_.begin(), &model);
  first_is_alone_ = true;
}

void ResidentSet::remove(Model& model) {
  std::erase(models_, &model);
  is_stale_ = true;
}

void ResidentSet::add(Model& model, Item& panel) {
  panel.model_ = &model;
  panel.index_ = panels_.size();
  panel.coldness_ = expected_coldness(panel.use);
  panels_.push_back(&panel);
  ++model.panels_;
  ++model.changes_;
  model.bytes_ += panel.bytes;
}

void ResidentSet::remove(Item& panel) {
  set_resident(panel, false);
  panels_.back()->index_ = panel.index_;
  panels_[panel.index_] = panels_.back();
  panels_.pop_back();
  Model& model = *panel.model_;
  --model.panels_;
  ++model.changes_;
  model.bytes_ -= panel.bytes;
}

void ResidentSet::offer(Item& panel) {
  const std::uint64_t other_bytes = working_bytes(false) + unavailable_bytes_;
  const std::uint64_t room = streams_ ? split_.room_for_some(other_bytes) : split_.room_for_all(other_bytes);
  set_resident(panel, resident_cost_ + split_.cost(panel.bytes) <= room);
  streams_ = streams_ || !panel.is_resident_;
}

void ResidentSet::set_favoured(Model& model, bool is_favoured) {
  if (std::exchange(model.is_favoured_, is_favoured) == is_favoured || !is_favoured) return;
  std::erase(models_, &model);
  models_.insert(models_.begin(), &model);
  first_is_alone_ = false;
  is_stale_ = true;
}

std::uint64_t ResidentSet::favoured_cost() const {
  std::uint64_t cost = 0;
  for (const Model* model : models_) cost += model->is_favoured_ ? model->resident_cost_ : 0;
  return cost;
}

bool ResidentSet::outranks_residents(const Model& model) const {
  return models_.front() == &model && resident_cost_ > model.resident_cost_;
}

void ResidentSet::remove_working_bytes(Model& model, std::uint64_t bytes) {
  model.working_bytes_.erase(model.working_bytes_.find(bytes));
}

std::uint64_t ResidentSet::working_bytes(bool of_idle_models_too) const {
  std::uint64_t most = 0;
  for (const Model* model : models_) {
    if (!model->working_bytes_.empty()) most = std::max(most, *model->working_bytes_.rbegin());
    if (first_is_alone_ && !of_idle_models_too) break;
  }
  return most;
}

void ResidentSet::set_elsewhere(Item& panel, Elsewhere elsewhere) {
  if (std::exchange(panel.elsewhere_, elsewhere) != elsewhere) ++panel.model_->changes_;
}

void ResidentSet::set_unavailable_bytes(std::uint64_t bytes) {
  if (std::exchange(unavailable_bytes_, bytes) != bytes) is_stale_ = true;
}

void ResidentSet::set_resident(Item& panel, bool resident) {
  if (std::exchange(panel.is_resident_, resident) == resident) return;
  for (std::uint64_t* cost : {&resident_cost_, &panel.model_->resident_cost_}) {
    *cost = resident ? *cost + split_.cost(panel.bytes) : *cost - split_.cost(panel.bytes);
  }
}

void ResidentSet::note_use(Item& panel, bool from_its_start) {
  Model& model = *panel.model_;
  ++panel.uses_;
  model.used_bytes_ += panel.bytes;
  model.last_used_ = ++clock_;
  if (first_is_alone_ && models_.front() != &model) {
    first_is_alone_ = false;
    is_stale_ = true;
  }
  if (model.pass_began_ == 0) model.pass_began_ = clock_;
  if (!from_its_start) return;
  if (panel.pass_ == model.pass_) begin_pass(model);
  panel.pass_ = model.pass_;
}

void ResidentSet::begin_pass(Model& model) {
  const std::uint64_t since = std::exchange(model.pass_began_, clock_);
  ++model.pass_;
  const auto is_in_use = [&](const Model* each) { return each->is_favoured_ || each->last_used_ >= since; };
  const auto end = std::next(std::ranges::find(models_, &model));
  if (!std::all_of(models_.begin(), end, is_in_use)) {
    std::stable_partition(models_.begin(), end, is_in_use);
    is_stale_ = true;
  }
  // A favoured model, such as a draft, makes several passes for each of another's.
  const bool is_alone = !model.is_favoured_ && std::ranges::count_if(models_, is_in_use) == 1;
  if (is_alone && !first_is_alone_) first_is_alone_ = is_stale_ = true;
}

bool ResidentSet::is_stale(const Model& in_use) const {
  const bool needs_judging = in_use.bytes_ > 0 && in_use.used_bytes_ >= kPassesPerJudgement * in_use.bytes_;
  // Waiting for a share of the panels to change keeps the cost of a run of edits linear.
  return is_stale_ || needs_judging || in_use.changes_ * 8 > in_use.panels_;
}

void ResidentSet::judge_coldness(Model& model) {
  double weighted_uses = 0;
  for (const Item* panel : panels_) {
    if (panel->model_ == &model) weighted_uses += static_cast<double>(panel->uses_ * panel->uses_ * panel->bytes);
  }
  const double usual_uses = weighted_uses / static_cast<double>(std::exchange(model.used_bytes_, 0));
  for (Item* panel : panels_) {
    if (panel->model_ != &model) continue;
    panel->coldness_ = observed_coldness(panel->use, panel->bytes, std::exchange(panel->uses_, 0), usual_uses);
  }
}

std::vector<ResidentSet::Item*> ResidentSet::replan() {
  for (int rank = 0; Model* model : models_) {
    if (model->bytes_ > 0 && model->used_bytes_ >= kPassesPerJudgement * model->bytes_) judge_coldness(*model);
    model->rank_ = rank++;
    model->changes_ = model->streamed_bytes_ = 0;
  }
  const auto can_stay = [&](const Item& panel) {
    return panel.elsewhere_ != Elsewhere::kWithFile && (keeps_tables_ || !panel.is_only_looked_up());
  };
  std::vector<Candidate> candidates;
  candidates.reserve(panels_.size());
  cost_of_all_ = 0;
  for (const Item* panel : panels_) {
    if (!can_stay(*panel)) continue;
    const Coldness coldness = panel->elsewhere_ == Elsewhere::kNo ? panel->coldness_ : kUnused;
    candidates.push_back({panel->bytes, panel->number, coldness, panel->model_->rank_});
    cost_of_all_ += split_.cost(panel->bytes);
  }
  const std::vector<bool> chosen =
      choose_residents(candidates, split_, working_bytes(false) + unavailable_bytes_, first_is_alone_);
  std::vector<Item*> changed;
  is_stale_ = streams_ = false;
  for (std::size_t next = 0; Item* panel : panels_) {
    const bool resident = can_stay(*panel) && chosen[next++];
    if (resident != panel->is_resident_) changed.push_back(panel);
    set_resident(*panel, resident);
    if (resident || !can_stay(*panel) || panel->coldness_ >= kUnused) continue;
    panel->model_->streamed_bytes_ += panel->bytes;
    streams_ = streams_ || !first_is_alone_ || panel->model_->rank_ == 0;
  }
  return changed;
}

}  // namespace headrace
