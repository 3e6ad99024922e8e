#include "headrace/libtorch/regions.h"

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <mutex>
#include <unordered_map>

#include "cell.h"
#include "convert.h"
#include "headrace/checkpoint_files.h"
#include "headrace/error.h"
#include "headrace/internal/paths.h"
#include "headrace/region_signature.h"
#include "headrace/text.h"
#include "leases.h"
#include "model.h"

namespace headrace::libtorch {

struct CompiledRegion::Package {
  explicit Package(const std::filesystem::path& path)
      : loader(path.string()), signature(loader.get_metadata()[std::string(kRegionKey)], printable(path.string())) {}

  std::mutex mutex;
  torch::inductor::AOTIModelPackageLoader loader;
  RegionSignature signature;
};

CompiledRegion::CompiledRegion(const std::filesystem::path& package) {
  check_not_an_impostor(expand_home(package));
  try {
    package_ = std::make_shared<Package>(expand_home(package));
  } catch (const HeadraceError&) {
    throw;
  } catch (const std::exception& error) {
    const std::string cause = describe(error);
    const char* const remedy = cause.find("executable stack") == std::string::npos
                                   ? "Write it with headrace.export_region, on this release of PyTorch."
                                   : "Export it again on this system, or set GLIBC_TUNABLES=glibc.rtld.execstack=2.";
    throw CheckpointError(
        c10::str(printable(package.string()), " cannot be loaded as a region (", cause, "). ", remedy));
  }
}

std::vector<at::Tensor> CompiledRegion::run(const torch::nn::Module& block,
                                            const std::vector<at::Tensor>& inputs) const {
  for (const at::Tensor& input : inputs) {
    if (input.defined() && input.requires_grad() && at::GradMode::is_enabled() && !input.is_leaf()) {
      throw ArgumentError("No gradient can pass through a compiled region. Run it under torch::NoGradGuard.");
    }
  }
  const at::NoGradGuard no_graph;
  std::unordered_map<std::string, at::Tensor> by_name;
  for (const Member& member : members_of(block)) {
    for (const std::string& name : member.described.names) by_name.emplace(name, member.tensor);
  }
  std::vector<at::Tensor> arguments;
  for (const std::string& name : package_->signature.weights()) {
    const auto found = by_name.find(name);
    if (found == by_name.end()) {
      throw ArgumentError(c10::str("This ", printable(block.name()), " lacks ", in_quotes(name),
                                   ", which the region takes. Register it under the exported block's name."));
    }
    arguments.push_back(found->second);
  }
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());

  std::vector<RegionArgument> described;
  std::vector<Borrowed> handles;
  for (const at::Tensor& argument : arguments) {
    if (!argument.defined() || !argument.is_cpu() || argument.layout() != at::kStrided) {
      throw ArgumentError("A compiled region takes dense tensors on the CPU. Convert its arguments to those.");
    }
    described.push_back({engine_dtype(argument.scalar_type()), argument.sizes().vec()});
    if (cell_of(argument) != nullptr) handles.push_back({argument, package_->signature.writes(described.size() - 1)});
  }
  package_->signature.check(described);

  const std::lock_guard lock(package_->mutex);
  std::vector<at::Tensor> outputs;
  with_values("A compiled region", handles, [&](const std::vector<at::Tensor>& views) {
    std::vector<at::Tensor> ordinary(arguments.size());
    auto next = views.begin();
    const auto given =
        c10::fmap(arguments, [&](const at::Tensor& each) { return cell_of(each) != nullptr ? *next++ : each; });
    for (std::size_t i = 0; i < given.size(); ++i) ordinary[i] = given[i].resolve_conj().resolve_neg().contiguous();
    try {
      outputs = package_->loader.run(ordinary);
    } catch (const std::exception& error) {
      throw ArgumentError(
          c10::str("The compiled region refused its inputs (", describe(error), "). Check their values."));
    }
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (package_->signature.writes(i) && !ordinary[i].is_same(given[i])) given[i].copy_(ordinary[i]);
    }
    for (at::Tensor& output : outputs) {
      const auto is_shared = [&](const at::Tensor& view) { return output.is_alias_of(view); };
      if (std::any_of(views.begin(), views.end(), is_shared)) output = output.clone();
    }
  });
  return outputs;
}

}  // namespace headrace::libtorch
