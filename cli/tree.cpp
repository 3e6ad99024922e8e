#include "tree.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <memory_resource>
#include <numeric>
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
  std::pmr::vector<Node*> children;
  const TensorInfo* tensor = nullptr;
  std::uint64_t bytes = 0;
  std::uint64_t marked_bytes = 0;
  std::size_t form = 0;  // A hash of all below it: equal for equal blocks.
};

std::size_t mixed(std::size_t hash, std::size_t value) { return (hash ^ value) * 0x9E3779B97F4A7C15U + (hash >> 29); }

// With the dot before every other character, so that all the names under one module stand together.
bool comes_first(std::string_view a, std::string_view b) {
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  if (in_a == a.end() || in_b == b.end()) return in_b != b.end();
  return *in_a == '.' || (*in_b != '.' && *in_a < *in_b);
}

// Takes names in that order.
void add(Node& root, const TensorInfo& tensor, std::uint64_t marked_bytes, std::pmr::memory_resource& memory) {
  const std::string_view name = tensor.name;
  Node* node = &root;
  for (std::size_t start = 0, depth = 1; start <= name.size(); ++depth) {
    const std::size_t end = depth == kDeepest ? name.size() : std::min(name.find('.', start), name.size());
    const std::string_view part = name.substr(start, end - start);
    if (node->children.empty() || node->children.back()->name != part) {
      Node* const child = new (memory.allocate(sizeof(Node))) Node{part, -1, std::pmr::vector<Node*>(&memory)};
      if (std::from_chars(part.begin(), part.end(), child->number).ptr != part.end()) child->number = -1;
      node->children.push_back(child);
    }
    node = node->children.back();
    node->bytes += tensor.bytes;
    node->marked_bytes += marked_bytes;
    start = end + 1;
  }
  node->tensor = &tensor;
}

void sort_and_hash(Node& node) {
  std::sort(node.children.begin(), node.children.end(),
            [](const Node* a, const Node* b) { return std::tie(a->number, a->name) < std::tie(b->number, b->name); });
  if (node.tensor != nullptr) {
    node.form = mixed(1 + static_cast<std::size_t>(node.tensor->format.dtype), node.tensor->format.scaled ? 64 : 128);
    node.form = mixed(node.form, std::hash<const Codec*>()(node.tensor->format.codec));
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
  const auto& children = parents.front()->children;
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
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  const auto by_name = [&](std::size_t a, std::size_t b) { return comes_first(tensors[a].name, tensors[b].name); };
  if (!std::is_sorted(order.begin(), order.end(), by_name)) std::sort(order.begin(), order.end(), by_name);
  std::pmr::monotonic_buffer_resource memory;
  Node root;
  for (const std::size_t i : order) add(root, tensors[i], marked_bytes.empty() ? 0 : marked_bytes[i], memory);
  sort_and_hash(root);
  std::vector<TreeLine> lines;
  draw({&root}, "", lines);
  std::size_t width = 0;
  for (const TreeLine& line : lines) width = std::max(width, std::min(line.label.size(), kWidestLabel));
  std::string text;
  for (const TreeLine& line : lines) text += fmt::format("{:<{}}  {}\n", line.label, width, describe(line));
  return text;
}

}  // namespace headrace::cli
