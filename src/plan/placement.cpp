// Filling devices from a queue of modules, splitting those that do not fit.
#include <algorithm>
#include <deque>

#include "headrace/device_map.h"
#include "headrace/error.h"

namespace headrace {

class ModuleTree::Placer {
 public:
  Placer(const ModuleTree& tree, const std::vector<Device>& devices, bool fall_back)
      : tree_(tree),
        devices_(devices),
        fallbacks_left_(fall_back ? 2 * tree.nodes_.size() * devices.size() : 0),
        queue_(tree.children_[0].begin(), tree.children_[0].end()),
        used_bytes_(devices.size()) {
    find_largest_layer(true);
  }

  Placement run() {
    while (!queue_.empty()) {
      const std::size_t node = queue_.front();
      queue_.pop_front();
      std::erase_if(largest_layers_, [&](std::size_t layer) { return tree_.holds(node, layer); });
      if (largest_layers_.empty()) find_largest_layer(false);
      consider(node);
    }
    bool has_accelerator = false;
    bool buffers_fit = false;
    for (std::size_t i = 0; i < devices_.size(); ++i) {
      if (!devices_[i].is_accelerator) continue;
      has_accelerator = true;
      buffers_fit = buffers_fit || used_bytes_[i] + offloaded_buffer_bytes_ <= devices_[i].budget_bytes;
    }
    if (has_accelerator && !buffers_fit) result_.stranded_buffer_bytes = offloaded_buffer_bytes_;
    return result_;
  }

 private:
  using Queue = std::deque<std::size_t>;

  // A node with the queued items that share a parameter with it.
  struct Bundle {
    double bytes;
    std::vector<std::size_t> partners;
  };

  Bundle bundle_of(std::size_t node, const Queue& queue) const {
    Bundle bundle{tree_.bytes_[node], {}};
    for (const auto& tie : tree_.ties_) {
      if (std::ranges::none_of(tie, [&](std::size_t member) { return tree_.holds(node, member); })) continue;
      for (const std::size_t member : tie) {
        const auto partner = std::ranges::find_if(queue, [&](std::size_t item) { return tree_.holds(item, member); });
        if (partner == queue.end()) continue;
        bundle.bytes += tree_.bytes_[*partner] - tree_.bytes_[member];
        bundle.partners.push_back(*partner);
      }
    }
    return bundle;
  }

  void consider(std::size_t node) {
    const Device& device = devices_[device_];
    const double reserve = device.runs_offloaded_layers ? largest_layer_bytes_ : 0;
    const Bundle bundle = bundle_of(node, queue_);
    double& used = used_bytes_[device_];
    if (!device.budget_bytes || used + bundle.bytes <= *device.budget_bytes - reserve) {
      used += bundle.bytes;
      return assign(node);
    }
    const double spare = *device.budget_bytes - reserve - used - tree_.bytes_[node];
    const auto divisible =
        std::ranges::find_if(bundle.partners, [&](std::size_t item) { return !tree_.is_atom(item); });
    if (spare >= 0 && divisible != bundle.partners.end()) {
      split(queue_, *divisible);
      queue_.push_front(node);
      return find_largest_layer(false);
    }
    if (spare <= 0 && !tree_.is_atom(node)) {
      queue_.push_front(node);
      split(queue_, node);
      return find_largest_layer(false);
    }
    std::optional<std::size_t> other;
    if (used == 0 && fallbacks_left_ > 0) {
      --fallbacks_left_;
      other = take_one_within(*device.budget_bytes - std::max(largest_layer_bytes_, bundle.bytes));
    }
    queue_.push_front(node);
    if (other) return queue_.push_front(*other);
    if (used == 0) result_.left_empty.emplace_back(device_, bundle.bytes + reserve);
    used += reserve;
    ++device_;
  }

  // Partners come along, and then theirs, so that no tie spans two devices.
  void assign(std::size_t first) {
    for (Queue group{first}; !group.empty(); group.pop_front()) {
      const std::size_t node = group.front();
      result_.entries.emplace_back(tree_.nodes_[node].name, device_);
      if (!devices_[device_].is_accelerator) offloaded_buffer_bytes_ += tree_.buffer_bytes_[node];
      for (const std::size_t partner : bundle_of(node, queue_).partners) {
        if (std::erase(queue_, partner) == 0) continue;
        group.push_back(partner);
        if (node != first) used_bytes_[device_] += tree_.bytes_[partner];
      }
    }
  }

  void split(Queue& queue, std::size_t node) const {
    const std::vector<std::size_t>& parts = tree_.children_[node];
    queue.insert(queue.erase(std::ranges::find(queue, node)), parts.begin(), parts.end());
  }

  void find_largest_layer(bool counting_loose_tensors) {
    largest_layer_bytes_ = 0;
    largest_layers_.clear();
    for (const std::size_t item : queue_) {
      for (std::size_t node = item; node < tree_.ends_[item];) {
        const bool is_module = tree_.nodes_[node].kind == TreeNode::Kind::kModule;
        if (tree_.is_atom(node) && (is_module || (counting_loose_tensors && node == item))) {
          if (tree_.bytes_[node] > largest_layer_bytes_) largest_layers_.clear();
          largest_layer_bytes_ = std::max(largest_layer_bytes_, tree_.bytes_[node]);
          if (tree_.bytes_[node] == largest_layer_bytes_) largest_layers_.push_back(node);
        }
        node = tree_.is_atom(node) ? tree_.ends_[node] : node + 1;
      }
    }
  }

  // Takes the first thing that fits out of the queue, splitting the modules around it.
  std::optional<std::size_t> take_one_within(double limit_bytes) {
    for (Queue search = queue_; !search.empty();) {
      const std::size_t node = search.front();
      search.pop_front();
      if (bundle_of(node, search).bytes <= limit_bytes) {
        const auto around = [&](std::size_t item) { return tree_.holds(item, node); };
        for (std::size_t item = 0; (item = *std::ranges::find_if(queue_, around)) != node;) split(queue_, item);
        std::erase(queue_, node);
        return node;
      }
      if (!tree_.is_atom(node))
        search.insert(search.begin(), tree_.children_[node].begin(), tree_.children_[node].end());
    }
    return std::nullopt;
  }

  const ModuleTree& tree_;
  const std::vector<Device>& devices_;
  std::size_t fallbacks_left_;  // Two tied items could otherwise stand in for each other for ever.
  Queue queue_;
  std::size_t device_ = 0;
  std::vector<double> used_bytes_;
  double largest_layer_bytes_ = 0;
  std::vector<std::size_t> largest_layers_;
  double offloaded_buffer_bytes_ = 0;
  Placement result_;
};

ModuleTree::Placement ModuleTree::place(const std::vector<Device>& devices, bool fall_back) const {
  if (devices.empty() || devices.back().budget_bytes) {
    throw ArgumentError("The last device has a budget, so some modules might have no place. End with the disk.");
  }
  return Placer(*this, devices, fall_back).run();
}

}  // namespace headrace
