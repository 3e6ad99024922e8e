#include "tree.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <deque>
#include <unordered_map>
#include <vector>

#include "headrace/text.h"

namespace headrace::cli {
namespace {

// The rest of a deeper name stays in one piece, which bounds the recursion.
constexpr int kDeepest = 32;
constexpr std::size_t kWidestLabel = 56;

struct Node {
  std::string_view name;
  std::int64_t number = -1;  // If the name is one.
  std::vector<Node*> children;
  const TensorInfo* tensor = nullptr;
  std::uint64_t bytes = 0;
  std::uint64_t marked_bytes = 0;
  std::size_t form = 0;  // A hash of all below it: equal for equal blocks.
};

std::size_t mixed(std::size_t hash, std::size_t value) { return (hash ^ value) * 0x9E3779B97F4A7C15U + (hash >> 29); }

class Tree {
 public:
  void add(const TensorInfo& tensor, std::uint64_t marked_bytes) {
    const std::string_view name = tensor.name;
    Node* node = &root;
    for (std::size_t start = 0, depth = 1; start <= name.size(); ++depth) {
      const std::size_t end = depth == kDeepest ? name.size() : std::min(name.find('.', start), name.size());
      Node*& child = by_path_[name.substr(0, end)];
      if (child == nullptr) {
        child = &nodes_.emplace_back(Node{name.substr(start, end - start)});
        if (std::from_chars(name.data() + start, name.data() + end, child->number).ptr != name.data() + end)
          child->number = -1;
        node->children.push_back(child);
      }
      node = child;
      node->bytes += tensor.bytes;
      node->marked_bytes += marked_bytes;
      start = end + 1;
    }
    node->tensor = &tensor;
  }

  Node root;

 private:
  std::deque<Node> nodes_;
  std::unordered_map<std::string_view, Node*> by_path_;
};

void sort_and_hash(Node& node) {
  std::sort(node.children.begin(), node.children.end(),
            [](const Node* a, const Node* b) { return std::tie(a->number, a->name) < std::tie(b->number, b->name); });
  if (node.tensor != nullptr) {
    node.form = mixed(1 + static_cast<std::size_t>(node.tensor->format.dtype), node.tensor->format.scaled ? 64 : 128);
    for (const std::int64_t size : node.tensor->shape) node.form = mixed(node.form, size);
  }
  for (Node* child : node.children) {
    sort_and_hash(*child);
    node.form = mixed(mixed(node.form, std::hash<std::string_view>()(child->name)), child->form);
  }
}

using Copies = std::vector<const Node*>;

Copies children_at(const Copies& parents, std::size_t first, std::size_t end) {
  Copies children;
  for (const Node* parent : parents) {
    for (std::size_t i = first; i < std::min(end, parent->children.size()); ++i)
      children.push_back(parent->children[i]);
  }
  return children;
}

// `parents` have the same form, and are drawn as one.
void draw(const Copies& parents, const std::string& indent, std::vector<TreeLine>& lines) {
  const std::vector<Node*>& children = parents.front()->children;
  for (std::size_t first = 0, end = 0; first < children.size(); first = end) {
    const auto continues = [&](const Node* last, const Node* next) {
      return last->number >= 0 && next->number - 1 == last->number && next->form == last->form;
    };
    for (end = first + 1; end < children.size() && continues(children[end - 1], children[end]);) ++end;
    Copies copies = children_at(parents, first, end);
    std::string label = printable(children[first]->name);
    if (end - first > 1) label += fmt::format("-{} ({} times)", children[end - 1]->name, end - first);
    while (end - first == 1 && copies.front()->tensor == nullptr && copies.front()->children.size() == 1) {
      copies = children_at(copies, 0, 1);
      label += "." + printable(copies.front()->name);
    }
    TreeLine line{indent + label, copies.front()->tensor};
    for (const Node* copy : copies) {
      line.bytes += copy->bytes;
      line.marked_bytes += copy->marked_bytes;
    }
    lines.push_back(std::move(line));
    draw(copies, indent + "  ", lines);
  }
}

}  // namespace

std::string draw_tree(std::span<const TensorInfo> tensors, std::span<const std::uint64_t> marked_bytes,
                      const std::function<std::string(const TreeLine&)>& describe) {
  Tree tree;
  for (std::size_t i = 0; i < tensors.size(); ++i) tree.add(tensors[i], marked_bytes.empty() ? 0 : marked_bytes[i]);
  sort_and_hash(tree.root);
  std::vector<TreeLine> lines;
  draw({&tree.root}, "", lines);
  std::size_t width = 0;
  for (const TreeLine& line : lines) width = std::max(width, std::min(line.label.size(), kWidestLabel));
  std::string text;
  for (const TreeLine& line : lines) text += fmt::format("{:<{}}  {}\n", line.label, width, describe(line));
  return text;
}

}  // namespace headrace::cli
