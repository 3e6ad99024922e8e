// Placing a model's modules on devices, as accelerate's device maps do. Pure functions.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace headrace {

// A module or one of its tensors. A tree lists the root first, and after each module its parameters, then its children
// with all below them, then its buffers.
struct TreeNode {
  enum class Kind : std::uint8_t { kModule, kParameter, kBuffer };

  std::string name;  // Dotted, from the root, whose own name is empty.
  Kind kind = Kind::kModule;
  std::size_t parent = 0;
  std::string class_name;      // Of a module.
  std::uint64_t identity = 0;  // Of a tensor: the same under each of its names.
  double bytes = 0;            // Of a tensor. A boolean counts as one bit.
};

class ModuleTree {
 public:
  // Throws ArgumentError if a node comes before its parent.
  explicit ModuleTree(std::vector<TreeNode> nodes, std::set<std::string> no_split_classes = {});

  // Of every node that has a tensor counted in it. A tied tensor counts under its first name.
  std::vector<std::pair<std::string, double>> sizes() const;
  // The sorted names of each parameter that has several.
  std::vector<std::vector<std::string>> tied_parameters() const;

  // Lowers the accelerators' budgets so that filling them in turn shares the model evenly. With `spare_first`, the
  // first gets only what the others cannot hold.
  std::vector<double> balance(std::vector<double> budgets, bool spare_first) const;

  struct Device {
    std::optional<double> budget_bytes;  // Unlimited if empty, which the last device must be.
    bool is_accelerator = false;
    bool runs_offloaded_layers = false;  // It keeps room for the largest layer still to be placed.
  };
  struct Placement {
    std::vector<std::pair<std::string, std::size_t>> entries;  // From a name to the index of a device.
    std::vector<std::pair<std::size_t, double>> left_empty;    // Devices, with the budget that each would have needed.
    double stranded_buffer_bytes = 0;  // Buffers of offloaded modules, if no accelerator has room for them.
  };
  // Fills the devices in order. With `fall_back`, a device that would stay empty takes any later module that fits.
  Placement place(const std::vector<Device>& devices, bool fall_back) const;

 private:
  class Placer;

  bool is_atom(std::size_t node) const;
  bool holds(std::size_t node, std::size_t other) const { return node <= other && other < ends_[node]; }

  std::vector<TreeNode> nodes_;
  std::set<std::string> no_split_classes_;
  std::vector<std::vector<std::size_t>> children_;
  std::vector<std::size_t> ends_;  // One past the last node below each.
  std::vector<double> bytes_;
  std::vector<double> buffer_bytes_;
  std::vector<bool> counted_;
  std::vector<std::vector<std::size_t>> ties_;
};

// Replaces the entries under a module by one for the module, wherever there are several and they agree.
std::vector<std::pair<std::string, std::size_t>> collapse_device_map(
    const std::vector<std::pair<std::string, std::size_t>>& entries);

}  // namespace headrace
