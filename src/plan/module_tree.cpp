// A tree's sizes and ties, and what follows from them alone.
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <unordered_map>

#include "headrace/device_map.h"
#include "headrace/error.h"

namespace headrace {

using Kind = TreeNode::Kind;

ModuleTree::ModuleTree(std::vector<TreeNode> nodes, std::set<std::string> no_split_classes)
    : nodes_(std::move(nodes)),
      no_split_classes_(std::move(no_split_classes)),
      children_(nodes_.size()),
      ends_(nodes_.size()),
      bytes_(nodes_.size()),
      buffer_bytes_(nodes_.size()),
      counted_(nodes_.size()) {
  if (nodes_.empty()) throw ArgumentError("A module tree has no root. List the root first.");
  std::map<std::pair<Kind, std::uint64_t>, std::size_t> group_of;
  for (std::size_t i = 1; i < nodes_.size(); ++i) {
    const TreeNode& node = nodes_[i];
    if (node.parent >= i) throw ArgumentError("A module tree lists a node before its parent. List parents first.");
    children_[node.parent].push_back(i);
    if (node.kind == Kind::kModule) continue;
    const auto [group, is_first] = group_of.try_emplace({node.kind, node.identity}, ties_.size());
    if (is_first) ties_.emplace_back();
    if (node.kind == Kind::kParameter) ties_[group->second].push_back(i);
    counted_[i] = is_first;
    bytes_[i] = is_first ? node.bytes : 0;
    buffer_bytes_[i] = node.kind == Kind::kBuffer ? node.bytes : 0;
  }
  for (std::size_t i = nodes_.size(); i-- > 0;) {
    ends_[i] = children_[i].empty() ? i + 1 : ends_[children_[i].back()];
    if (i == 0) break;
    const std::size_t parent = nodes_[i].parent;
    bytes_[parent] += bytes_[i];
    buffer_bytes_[parent] += buffer_bytes_[i];
    counted_[parent] = counted_[parent] || counted_[i];
  }
  std::erase_if(ties_, [](const auto& group) { return group.size() < 2; });
  for (auto& group : ties_) {
    std::sort(group.begin(), group.end(),
              [&](std::size_t a, std::size_t b) { return nodes_[a].name < nodes_[b].name; });
  }
}

bool ModuleTree::is_atom(std::size_t node) const {
  const auto is_module = [&](std::size_t child) { return nodes_[child].kind == Kind::kModule; };
  return no_split_classes_.contains(nodes_[node].class_name) || std::ranges::none_of(children_[node], is_module);
}

std::vector<std::pair<std::string, double>> ModuleTree::sizes() const {
  std::vector<std::pair<std::string, double>> sizes;
  for (std::size_t i = 0; i < nodes_.size(); ++i) {
    if (counted_[i]) sizes.emplace_back(nodes_[i].name, bytes_[i]);
  }
  return sizes;
}

std::vector<std::vector<std::string>> ModuleTree::tied_parameters() const {
  std::vector<std::vector<std::string>> groups;
  for (const auto& tie : ties_) {
    groups.emplace_back();
    for (const std::size_t node : tie) groups.back().push_back(nodes_[node].name);
  }
  return groups;
}

std::vector<double> ModuleTree::balance(std::vector<double> budgets, bool spare_first) const {
  std::vector<std::size_t> usable;
  for (std::size_t i = 0; i < budgets.size(); ++i) {
    if (budgets[i] > 0) usable.push_back(i);
  }
  if (usable.size() < 2) return budgets;

  // Modules do not divide evenly, so each device is allowed a little more than a typical one on top of its share.
  std::vector<std::size_t> blocks;
  double innermost_bytes = 0;
  double innermost_count = 0;
  const auto has_tensors = [&](std::size_t node) { return nodes_[node].kind == Kind::kModule && counted_[node]; };
  for (std::size_t i = 1; i < nodes_.size(); ++i) {
    if (!has_tensors(i)) continue;
    if (no_split_classes_.contains(nodes_[i].class_name)) blocks.push_back(i);
    if (std::ranges::any_of(children_[i], has_tensors)) continue;
    innermost_bytes += bytes_[i];
    ++innermost_count;
  }
  // The first of each class stands for it. One with only buffers does so only if all are like that.
  std::stable_partition(blocks.begin(), blocks.end(),
                        [&](std::size_t block) { return bytes_[block] > buffer_bytes_[block]; });
  std::set<std::string> classes_seen;
  double largest_block = 0;
  for (const std::size_t block : blocks) {
    if (classes_seen.insert(nodes_[block].class_name).second) largest_block = std::max(largest_block, bytes_[block]);
  }
  const double typical = std::max(largest_block, std::floor(innermost_bytes / std::max(innermost_count, 1.0)));
  const double share = std::floor(bytes_[0] / static_cast<double>(usable.size() - (spare_first ? 1 : 0)));
  for (std::size_t i = spare_first ? 1 : 0; i + 1 < usable.size(); ++i) {
    budgets[usable[i]] = std::min(budgets[usable[i]], share + std::floor(1.25 * typical));
  }
  if (spare_first) {
    double& first = budgets[usable.front()];
    const double others = std::accumulate(budgets.begin(), budgets.end(), -first);
    first = std::clamp(bytes_[0] - others, 0.0, first);
  }
  return budgets;
}

namespace {

using Entries = std::vector<std::pair<std::string, std::size_t>>;

// `members` are the indexes of the entries whose names start with `prefix`.
void collapse(const Entries& entries, const std::vector<std::size_t>& members, const std::string& prefix,
              std::vector<bool>& replaced, Entries& added) {
  if (members.size() < 2) return;
  const std::size_t device = entries[members.front()].second;
  if (std::ranges::all_of(members, [&](std::size_t i) { return entries[i].second == device; })) {
    for (const std::size_t i : members) replaced[i] = true;
    added.emplace_back(prefix.substr(0, prefix.empty() ? 0 : prefix.size() - 1), device);
    return;
  }
  std::vector<std::string> inner_prefixes;
  std::unordered_map<std::string, std::vector<std::size_t>> inner;
  for (const std::size_t i : members) {
    const std::size_t dot = entries[i].first.find('.', prefix.size());
    if (dot == std::string::npos) continue;
    const auto [group, is_new] = inner.try_emplace(entries[i].first.substr(0, dot + 1));
    if (is_new) inner_prefixes.push_back(group->first);
    group->second.push_back(i);
  }
  for (const std::string& inner_prefix : inner_prefixes)
    collapse(entries, inner[inner_prefix], inner_prefix, replaced, added);
}

}  // namespace

Entries collapse_device_map(const Entries& entries) {
  std::vector<std::size_t> all(entries.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<bool> replaced(entries.size());
  Entries added;
  collapse(entries, all, "", replaced, added);
  Entries result;
  for (const std::size_t i : all) {
    if (!replaced[i]) result.push_back(entries[i]);
  }
  result.insert(result.end(), added.begin(), added.end());
  return result;
}

}  // namespace headrace
