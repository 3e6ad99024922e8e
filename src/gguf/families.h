// The architectures whose files can be given to transformers' classes: what their tensors are called there, and how
// llama.cpp's converter changed them on the way.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

namespace headrace::gguf {

class Metadata;
class ModelFile;

// What a module is called in the file, and in the model. A "#" stands for its block's number. The ".weight" or ".bias"
// after it carries over. Several modules that have one name in the model are joined, in the order of their rules.
struct NameRule {
  std::string_view stored;
  std::string_view name;
  std::string_view published{};  // If safetensors checkpoints have another name than the model.
  std::string_view only_with{};  // The rule holds only in a file that has this tensor too.
  bool is_parameter = false;     // The name is that of a parameter and not of a module, so nothing carries over.
};

// The names of a block's experts, which models keep in two stacks. A bias has the name of its stack and "_bias".
struct ExpertNames {
  std::string_view gate_and_up;
  std::string_view down;
  // Where checkpoints have the experts apart, a "*" stands for the number. Where they have stacks, `published_up` is
  // empty, and `published_gate` is the first stack.
  std::string_view published_gate;
  std::string_view published_up;
  std::string_view published_down;
};

struct Family {
  std::string_view architecture;
  // Returns the contents of config.json, apart from token ids.
  nlohmann::json (*configure)(const ModelFile& file);
  std::vector<NameRule> names;
  ExpertNames experts{};
  bool pairs_rotary_rows = false;       // The rows of queries and keys are stored as paired_rows_format describes.
  bool adds_one_to_norms = false;       // The model's norms multiply by one plus their weight, which is what is stored.
  bool joins_attention_inputs = false;  // The model has one matrix for queries, keys and values.
  bool transposes_blocks = false;       // The model has its blocks' matrices as [inputs, outputs].
  bool alternates_gate_and_up = false;  // An expert's two kinds of rows take turns, and the stacks are transposed.
};

// Null if there is none.
const Family* find_family(std::string_view architecture);
// Throws CheckpointError if there is none.
const Family& family_of(const Metadata& metadata);

}  // namespace headrace::gguf
