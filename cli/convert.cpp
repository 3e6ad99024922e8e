// `headrace convert`: reshards, casts, quantizes and renames a checkpoint.
#include <fmt/format.h>

#include <csignal>
#include <memory>

#include "commands.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/error.h"
#include "headrace/internal/paths.h"
#include "headrace/internal/quantizing.h"
#include "headrace/text.h"
#include "model_files.h"
#include "terminal.h"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

struct ConvertArguments {
  ModelArguments source;
  std::string destination;
  std::string storage_dtype;
  std::string max_shard_size = "5GB";
  ConvertOptions options;
};

void convert_one(const Checkpoint& source, const fs::path& folder, ConvertOptions options) {
  SaveResult result;
  {
    ProgressBar bar(quantizes(options.storage_dtype) ? "Quantizing" : "Converting");
    options.progress = bar.callback();
    result = convert_checkpoint(source, folder, options);
  }
  for (const auto& [name, count] : result.clamped) {
    fmt::print(stderr, "headrace: warning: {} holds {} values too large for its new type, which were clamped.\n",
               in_quotes(name), format_count(count));
  }
  for (const std::string& warning : result.warnings) fmt::print(stderr, "headrace: warning: {}\n", warning);
  const Checkpoint written = Checkpoint::open(result.path);
  print(fmt::format("Wrote {}: {} tensors, {} (from {}).\n", printable(result.path.string()),
                    format_count(written.tensors().size()), format_size(written.total_bytes()),
                    format_size(source.total_bytes())));
}

void copy_unless_there(const fs::path& source, const fs::path& target) {
  FileSystem& files = local_file_system();
  const std::string contents = files.open(source)->read_all();
  if (files.kind(target) != FileKind::kMissing) {
    if (files.open(target)->read_all() == contents) return;
    fmt::print(stderr, "headrace: warning: {} was there already and is kept, but the source's differs.\n",
               printable(target.string()));
    return;
  }
  const fs::path aside = target.parent_path() / (".headrace-copying-" + target.filename().string());
  files.create_folders(target.parent_path());
  files.remove(aside);
  const std::shared_ptr<WritableFile> copy = files.create(aside);
  copy->write(0, std::as_bytes(std::span(contents)), Transfer::kBuffered);
  copy->sync();
  files.rename(aside, target);
}

void convert(ConvertArguments& arguments, const CLI::App& command) {
  // A limit on file sizes should end in a message, and a tidy folder.
  std::signal(SIGXFSZ, SIG_IGN);
  ConvertOptions& options = arguments.options;
  options.max_shard_bytes = parse_size(arguments.max_shard_size);
  if (command.count("--storage-dtype") > 0)
    check_storage_dtype(options.storage_dtype.emplace(parse_dtype(arguments.storage_dtype)));
  if (arguments.destination.ends_with(".safetensors")) {
    throw ArgumentError(fmt::format("{} looks like a file, and DEST is a folder. Give the folder to write into.",
                                    in_quotes(arguments.destination)));
  }
  // A Hub name changes the working folder.
  const fs::path destination = is_hub_name(arguments.source.name) ? fs::absolute(expand_home(arguments.destination))
                                                                  : fs::path(arguments.destination);
  const bool names_source_variant = command.count("--source-variant") > 0;
  if (!names_source_variant) arguments.source.variant = options.variant;
  ModelFiles files(arguments.source, !names_source_variant);
  // A destination that cannot be made shows before the download.
  if (files.is_on_hub()) local_file_system().create_folders(destination);
  files.download();
  for (const auto& [name, source] : files.components())
    convert_one(source, name.empty() ? destination : destination / name, options);
  for (const fs::path& path : files.other_files()) {
    copy_unless_there(path, expand_home(destination) / path.lexically_relative(files.path()));
  }
}

}  // namespace

void add_convert(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("convert", "Reshard, cast, quantize or rename a checkpoint, in bounded memory");
  const auto arguments = std::make_shared<ConvertArguments>();
  const auto option = [&](const std::string& name, auto& value, const std::string& type, const std::string& help) {
    return command.add_option(name, value, help)->type_name(type);
  };
  arguments->source.add_to(command, "SOURCE");
  option("DEST", arguments->destination, "", "The folder to write into, which may be the source's")->required();
  option("--storage-dtype", arguments->storage_dtype, "T",
         "fp32, bf16, fp16, e4m3, e5m2, int8 or int4; norms and biases stay wide");
  option("--keep-wide", arguments->options.keep_wide, "NAME", "Do not narrow modules of this name; may be repeated")
      ->allow_extra_args(false);
  option("--max-shard-size", arguments->max_shard_size, "SIZE", "The most in one file (default: 5GB)");
  option("--variant", arguments->options.variant, "V", "The variant to write, and to read if the source has it");
  option("--source-variant", arguments->source.variant, "V", "The variant to read; '' is the default one");
  command.callback([arguments, &command] { convert(*arguments, command); });
}

}  // namespace headrace::cli
