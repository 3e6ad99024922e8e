// `load`, `load_state_dict`, `stream` and `stats`.
#include <algorithm>
#include <set>

#include "cell.h"
#include "convert.h"
#include "headrace/error.h"
#include "headrace/internal/budgets.h"
#include "headrace/internal/names.h"
#include "headrace/internal/original_checkpoint.h"
#include "headrace/internal/progress_bar.h"
#include "headrace/internal/quantization.h"
#include "headrace/internal/quantizing.h"
#include "headrace/internal/side_files.h"
#include "headrace/libtorch/streaming.h"
#include "headrace/text.h"
#include "model.h"
#include "original.h"
#include "stored.h"

namespace headrace::libtorch {
namespace {

namespace fs = std::filesystem;

// A model's tensor, and what it is to hold.
struct Slot {
  Member member;
  at::ScalarType dtype;
  const Stored* stored = nullptr;  // Null for its own values.
};

std::vector<Slot> slots_of(const torch::nn::Module& model, std::optional<at::ScalarType> dtype) {
  if (dtype) check_compute_dtype(engine_dtype(*dtype));
  std::vector<Slot> slots;
  for (Member& member : members_of(model)) {
    check_replaceable(member);
    const at::ScalarType own = member.tensor.scalar_type();
    slots.push_back({std::move(member), at::isFloatingType(own) ? dtype.value_or(own) : own});
  }
  return slots;
}

// A checkpoint's tensor, under the name that it is offered to the model by. An empty name leaves it out.
struct Offer {
  std::string stored_name;
  std::string name;
  const Stored* tensor;
};

std::vector<std::string> names_of(const std::vector<Slot>& slots) {
  std::vector<std::string> names;
  for (const Slot& slot : slots) std::ranges::copy(slot.member.described.names, std::back_inserter(names));
  return names;
}

std::vector<Offer> offers_for(const std::vector<Slot>& slots, const StoredTensors& checkpoint, const Rename& rename) {
  std::vector<Offer> offers;
  std::vector<std::string> names;
  for (const auto& [stored_name, tensor] : checkpoint.by_name()) {
    offers.push_back({stored_name, names.emplace_back(rename ? rename(stored_name) : stored_name), &tensor});
  }
  const std::map<std::string, std::string> unwrapped = unwrap_names(names, names_of(slots));
  for (Offer& each : offers) {
    if (unwrapped.contains(each.name)) each.name = unwrapped.at(each.name);
  }
  return offers;
}

void check_not_codes(const std::vector<Slot>& slots, const std::vector<Offer>& offers, const Checkpoint& checkpoint,
                     const fs::path& path) {
  std::map<std::string, const Slot*> slots_by_name;
  std::set<const Slot*> unfilled;
  for (const Slot& slot : slots) {
    for (const std::string& name : slot.member.described.names) slots_by_name[name] = &slot;
    if (!may_be_missing(slot.member.name())) unfilled.insert(&slot);
  }
  std::vector<OfferedTensor> tensors;
  for (const Offer& each : offers) {
    tensors.push_back({each.stored_name, each.tensor->format(), each.tensor->shown_shape(), Destination::kUnused});
    const auto slot = slots_by_name.find(each.name);
    if (slot == slots_by_name.end()) continue;
    const Member& member = slot->second->member;
    if (each.tensor->weight != nullptr && !member.tensor.is_floating_point()) {
      throw CheckpointError(c10::str(printable(path.string()), " is quantized, and the model would take the codes of ",
                                     in_quotes(each.stored_name),
                                     " without their scales. Make it a floating-point tensor."));
    }
    const bool is_wide = member.is_parameter && member.tensor.is_floating_point() && member.tensor.element_size() > 1;
    tensors.back().destination = is_wide ? Destination::kWideParameter : Destination::kOther;
    unfilled.erase(slot->second);
  }
  refuse_quantization(find_quantization(tensors, declared_for(checkpoint), !unfilled.empty()), path.string());
}

// Points the slots into `checkpoint`.
LoadReport pair_up(std::vector<Slot>& slots, const StoredTensors& checkpoint, const fs::path& path,
                   const std::string& model_class, const Rename& rename, bool allow_missing) {
  const std::vector<Offer> offers = offers_for(slots, checkpoint, rename);
  if (gguf_metadata(checkpoint.checkpoint()) == nullptr) check_not_codes(slots, offers, checkpoint.checkpoint(), path);
  std::map<std::string, const Stored*> by_name;
  std::vector<StoredTensor> stored;
  for (const auto& [stored_name, name, tensor] : offers) {
    if (name.empty()) continue;
    const auto [place, is_new] = by_name.emplace(name, tensor);
    if (is_new) stored.push_back({name, tensor->shown_shape()});
    if (place->second->name() == tensor->name()) continue;
    throw ArgumentError(c10::str("`rename` calls both ", in_quotes(place->second->name()), " and ",
                                 in_quotes(stored_name), " ", in_quotes(name),
                                 ". Leave one out, by returning no name for it."));
  }

  std::vector<ModelTensor> own;
  own.reserve(slots.size());
  for (const Slot& slot : slots) own.push_back(slot.member.described);
  Matching matching = match_tensors(own, stored, path.string());
  LoadReport report{{}, std::move(matching.extra)};
  std::size_t found_count = 0;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (!matching.found[i].empty()) {
      slots[i].stored = by_name.at(matching.found[i].back());
      ++found_count;
    } else if (!may_be_missing(slots[i].member.name())) {
      report.missing.push_back(slots[i].member.name());
    }
  }
  const auto check = allow_missing ? check_any_found : check_complete;
  check(report.missing, report.extra, path.string(), model_class, found_count + report.missing.size());
  if (const auto warning = describe_ignored_adapter(path, model_class)) {
    TORCH_WARN(*warning);
  }
  return report;
}

using Changes = std::vector<std::pair<Member, at::Tensor>>;

Changes as_ordinary_tensors(const std::vector<Slot>& slots) {
  std::vector<std::pair<Stored, at::ScalarType>> wanted;
  for (const Slot& slot : slots) {
    slot.stored ? void(wanted.emplace_back(*slot.stored, slot.dtype))
                : check_has_values(slot.member.name(), slot.member.tensor);
  }
  const std::vector<at::Tensor> tensors = read_all(wanted);
  Changes changes;
  auto next = tensors.begin();
  for (const Slot& slot : slots) {
    const at::Tensor& old = slot.member.tensor;
    if (slot.stored) {
      changes.emplace_back(slot.member, (next++)->reshape(old.sizes()).to(old.device()));
    } else if (slot.dtype != old.scalar_type()) {
      changes.emplace_back(slot.member, old.to(slot.dtype));
    }
  }
  return changes;
}

// Where a parameter's values are before the store has them.
class Source {
 public:
  explicit Source(const Slot& slot) : slot_(slot) {
    if (slot.stored == nullptr) check_has_values(slot.member.name(), slot.member.tensor);
    const at::Tensor& own = slot.member.tensor;
    format = slot.stored                     ? slot.stored->format()
             : cell_of(own) && is_whole(own) ? cell_of(own)->format()
                                             : StorageFormat{engine_dtype(own.scalar_type())};
    // The engine converts only among floating types. LibTorch does the rest, once.
    is_readable_ = can_cast(format.dtype, engine_dtype(slot.dtype));
    if (!is_readable_) format = {engine_dtype(slot.dtype)};
  }

  Weight add_to(WeightStore& store, const WeightLayout& layout) const {
    const Stored* const stored = slot_.stored;
    const std::int64_t count = element_count(layout.shape);
    if (stored && is_readable_ && layout.format == format && count > 0)
      return add_record(store, layout, stored->parts());
    Weight values = stored ? standalone_record(layout.shape, stored->format(), stored->parts())
                           : current_weight(slot_.member.tensor);
    if (!is_readable_) values = weight_of(read(values, 0, count, slot_.dtype).view(layout.shape));
    const Conversion conversion = store.add_converted(layout, values, execution());
    warn_of_clamping(layout.name, conversion.clamped, layout.format.dtype);
    return conversion.weight;
  }

  StorageFormat format;

 private:
  const Slot& slot_;
  bool is_readable_;
};

// Null unless some weight is or will be quantized. A GGUF file does not tell what its weights were before.
std::shared_ptr<const Original> original_for(const std::vector<Slot>& slots, const StreamOptions& options,
                                             const std::shared_ptr<const StoredTensors>& opened) {
  const Checkpoint& checkpoint = opened->checkpoint();
  const auto is_encoded = [](const Slot& slot) { return slot.stored && slot.stored->format().codec != nullptr; };
  const bool is_quantized =
      std::ranges::any_of(slots, is_encoded) || quantizes(storage_argument(options.storage_dtype));
  if (!is_quantized || gguf_metadata(checkpoint) != nullptr) return nullptr;
  const auto original = std::make_shared<Original>(Original{original_dtype(checkpoint, opened->quantized())});
  const bool is_whole = std::ranges::all_of(slots, [](const Slot& slot) { return slot.stored != nullptr; });
  if (opened->quantized().weights.empty() || !is_whole || options.rename || options.storage_dtype) return original;
  original->tensors = opened;
  for (const Slot& slot : slots) original->sources[slot.member.name()] = slot.stored;
  original->declaring_files =
      declaring_files(fs::absolute(checkpoint.path()).parent_path(), pending_companions(checkpoint));
  return original;
}

// The model is changed only once nothing can fail any more.
void install(const std::vector<Slot>& slots, const StreamOptions& options,
             const std::shared_ptr<const Original>& original = nullptr) {
  const std::optional<DType> storage_dtype = storage_argument(options.storage_dtype);
  std::vector<Slot> buffers;
  std::vector<const Slot*> parameters;
  std::vector<WeightLayout> layouts;
  std::uint64_t total_bytes = 0;
  for (const Slot& slot : slots) {
    if (!slot.member.tensor.is_cpu()) {
      throw ArgumentError(c10::str(in_quotes(slot.member.name()), " is on ", slot.member.tensor.device(),
                                   ". From C++, models stream on the CPU: move it there."));
    }
    if (!slot.member.is_parameter) {
      buffers.push_back(slot);
      continue;
    }
    parameters.push_back(&slot);
    ModelTensor as_stored = slot.member.described;
    if (slot.stored && slot.stored->view()) as_stored.shape = slot.stored->shape();
    layouts.push_back(layout_of(as_stored, Source(slot).format, storage_dtype, engine_dtype(slot.dtype)));
    total_bytes += stored_bytes(layouts.back().format, layouts.back().shape);
  }
  if (options.budget && options.shared_budget) {
    throw ArgumentError("stream was given both `budget` and `shared_budget`. Give one of them.");
  }
  StoreOptions wanted{
      .io = options.io, .offload_dir = options.offload_dir, .budget = options.shared_budget, .exact = options.exact};
  if (options.budget) {
    wanted.budget_bytes = parse_size(options.budget->text, total_bytes);
    check_budget(layouts, *wanted.budget_bytes);  // Before the store's own check, which cannot name a weight.
  }
  const auto store = std::make_shared<WeightStore>(wanted);
  check_budget(layouts, store->budget().bytes());
  Changes changes = as_ordinary_tensors(buffers);
  ProgressBar bar("Quantizing");
  const Progress progress = quantizes(storage_dtype) ? bar.callback() : Progress();
  for (std::size_t i = 0, done_bytes = 0; i < layouts.size(); ++i) {
    const Weight weight = Source(*parameters[i]).add_to(*store, layouts[i]);
    if (progress) progress(done_bytes += stored_bytes(layouts[i].format, layouts[i].shape), total_bytes);
    const Stored* const stored = parameters[i]->stored;
    const at::Tensor handle =
        make_handle({layouts[i].name, layouts[i].shape, store, weight, nullptr, original}, parameters[i]->dtype);
    if (const View* const view = stored ? stored->view() : nullptr) {
      handle.unsafeGetTensorImpl()->set_sizes_and_strides(view->sizes, view->strides);
    }
    changes.emplace_back(parameters[i]->member, handle);
  }
  store->load_resident();
  for (const auto& [member, values] : changes) put(member, values);
}

}  // namespace

LoadReport load(torch::nn::Module& model, const fs::path& checkpoint, const LoadOptions& options) {
  const Plainly plainly;
  std::vector<Slot> slots = slots_of(model, options.dtype);
  const StoredTensors opened(Checkpoint::open(checkpoint, {options.variant}), names_of(slots), options.rename);
  LoadReport report = pair_up(slots, opened, checkpoint, model.name(), options.rename, options.allow_missing);
  for (const auto& [member, values] : as_ordinary_tensors(slots)) put(member, values);
  return report;
}

StateDict load_state_dict(const fs::path& checkpoint, const StateDictOptions& options) {
  const Plainly plainly;
  if (options.dtype && !at::isFloatingType(*options.dtype)) {
    throw ArgumentError(c10::str("Weights cannot be loaded as ", dtype_name(engine_dtype(*options.dtype)),
                                 ". Use a floating-point dtype."));
  }
  const StoredTensors opened(Checkpoint::open(checkpoint, {options.variant}));
  std::vector<std::pair<Stored, at::ScalarType>> wanted;
  for (const auto& [name, stored] : opened.by_name()) {
    const at::ScalarType own = exact_dtype(stored.format());
    if (name == stored.name()) wanted.emplace_back(stored, at::isFloatingType(own) ? options.dtype.value_or(own) : own);
  }
  const std::vector<at::Tensor> values = read_all(wanted);
  StateDict tensors;
  for (std::size_t i = 0; i < values.size(); ++i) tensors[wanted[i].first.name()] = values[i];
  for (const auto& [alias, name] : opened.checkpoint().ties()) tensors[alias] = tensors.at(name);
  return tensors;
}

LoadReport stream(torch::nn::Module& model, const fs::path& checkpoint, const StreamOptions& options) {
  const Plainly plainly;
  std::vector<Slot> slots = slots_of(model, options.dtype);
  const auto opened = std::make_shared<const StoredTensors>(Checkpoint::open(checkpoint, {options.variant}),
                                                            names_of(slots), options.rename);
  LoadReport report = pair_up(slots, *opened, checkpoint, model.name(), options.rename, options.allow_missing);
  install(slots, options, original_for(slots, options, opened));
  return report;
}

void stream(torch::nn::Module& model, const StreamOptions& options) {
  const Plainly plainly;
  install(slots_of(model, options.dtype), options);
}

StoreStats stats(const torch::nn::Module& model) {
  std::vector<WeightStore> stores;
  for (const Member& member : members_of(model)) {
    const Cell* const cell = cell_of(member.tensor);
    if (cell != nullptr && cell->has_values()) stores.push_back(*cell->store());
  }
  if (!stores.empty()) return total_stats(stores);
  throw ArgumentError(
      c10::str("This ", model.name(), " has no streamed weights. Pass a model that was given to stream."));
}

}  // namespace headrace::libtorch
