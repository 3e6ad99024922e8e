#include "headrace/snapshot.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/on_exit.h"
#include "headrace/error.h"
#include "headrace/internal/paths.h"
#include "headrace/internal/work_folder.h"
#include "headrace/text.h"
#include "train/snapshot_manifest.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "slices-";

fs::path folder_of_rank(const fs::path& slices, int rank) { return slices / fmt::format("rank-{}", rank); }

bool exists_at(const fs::path& path) { return local_file_system().kind(path) != FileKind::kMissing; }

void put_whole(const fs::path& path, std::string_view text) {
  replace_file(path, [&](const fs::path& aside) {
    const auto file = local_file_system().create(aside / "text");
    file->write(0, std::as_bytes(std::span(text)), Transfer::kBuffered);
    file->sync();
    return aside / "text";
  });
}

// The result is empty if the folder has no manifest.
std::string slices_in_use(const fs::path& folder) {
  if (!exists_at(folder / kManifestName)) return "";
  return decode_manifest(read_small_file(folder / kManifestName), folder).slices;
}

void remove_slices(const fs::path& folder, const std::string& name) {
  std::error_code ignored;
  if (name.starts_with(kPrefix)) fs::remove_all(folder / name, ignored);
}

// A folder of slices is named by a manifest only once, so the one that this save displaces is never needed again.
void commit(const fs::path& folder, const StoredManifest& manifest) {
  FileSystem& files = local_file_system();
  for (int rank = 0; rank < manifest.world_size; ++rank) {
    if (files.kind(folder_of_rank(folder / manifest.slices, rank)) == FileKind::kFolder) continue;
    throw CheckpointError(fmt::format("Rank 0 does not see what rank {} saved in {}. Use a folder that all share.",
                                      rank, printable(folder.string())));
  }
  files.sync_folder(folder / manifest.slices);
  files.sync_folder(folder);
  std::string displaced;
  try {
    displaced = slices_in_use(folder);
  } catch (const CheckpointError&) {  // Saving over a broken checkpoint is a way to mend it.
    displaced.clear();
  }
  put_whole(folder / kManifestName, encode_manifest(manifest));
  remove_slices(folder, displaced);
}

// Collective. Returns what `read` returns on rank 0, so that all ranks see the same text even while another job saves.
std::string read_on_rank_zero(Ranks& ranks, const std::function<std::string()>& read) {
  std::string text;
  ranks.together([&] {
    if (ranks.rank() == 0) text = read();
  });
  return ranks.share(text)[0];
}

std::string read_manifest(const fs::path& folder) {
  if (exists_at(folder / kManifestName)) return read_small_file(folder / kManifestName);
  throw CheckpointError(fmt::format("{} {}. Check the folder and the tag.", printable(folder.string()),
                                    exists_at(folder) ? "has no manifest.json, so headrace has not finished a training "
                                                        "checkpoint there"
                                                      : "does not exist"));
}

}  // namespace

void save_snapshot(Ranks& ranks, const fs::path& root, const std::string& tag, bool make_latest,
                   const SnapshotManifest& manifest, const std::function<void(const fs::path&)>& write_own) {
  ranks.meet("save_checkpoint with the tag " + tag);
  const fs::path folder = fs::absolute(root.empty() ? "." : expand_home(root)) / checked_tag(tag);
  std::optional<WorkFolder> work;
  const OnExit tidy([&] {
    if (!work) return;
    work.reset();
    remove_abandoned_folders(folder, kPrefix, [&](const std::string& name) { return name == slices_in_use(folder); });
  });
  const std::string slices =
      read_on_rank_zero(ranks, [&] { return work.emplace(folder, kPrefix).path().filename().string(); });
  try {
    ranks.together([&] { write_own(folder_of_rank(folder / slices, ranks.rank())); });
  } catch (...) {
    if (ranks.rank() == 0) remove_slices(folder, slices);
    throw;
  }
  ranks.together([&] {
    if (ranks.rank() != 0) return;
    commit(folder, {manifest, slices, ranks.size()});
    if (make_latest) put_whole(folder.parent_path() / "latest", tag);
  });
}

std::optional<Snapshot> Snapshot::open(Ranks& ranks, const fs::path& root, std::optional<std::string> tag,
                                       const std::map<std::string, Shape>& shapes) {
  std::optional<Snapshot> snapshot = open_any(ranks, root, std::move(tag));
  if (snapshot) ranks.together([&] { snapshot->check_shapes(shapes); });
  return snapshot;
}

std::optional<Snapshot> Snapshot::open_any(Ranks& ranks, const fs::path& root, std::optional<std::string> tag) {
  // Ranks that were given different tags would load a mixture.
  ranks.meet(tag ? "load_checkpoint with the tag " + *tag : "load_checkpoint");
  if (tag) checked_tag(*tag);
  const fs::path found = expand_home(root);
  if (!tag) tag = read_on_rank_zero(ranks, [&] { return exists_at(found / "latest") ? read_latest(found) : ""; });
  if (tag->empty()) return std::nullopt;
  const fs::path folder = found / *tag;
  const auto current_manifest = [&] { return read_on_rank_zero(ranks, [&] { return read_manifest(folder); }); };
  for (std::string manifest = current_manifest();;) {
    try {
      std::optional<Snapshot> snapshot;
      ranks.together([&] { snapshot = Snapshot(folder, manifest, ranks.rank()); });
      return snapshot;
    } catch (const CheckpointError&) {
      // Another job may have saved this tag meanwhile, and removed the slices that the old manifest named.
      const std::string tried = std::exchange(manifest, current_manifest());
      if (manifest == tried) throw;
    }
  }
}

Snapshot::Snapshot(fs::path folder, std::string_view manifest, int rank) : folder_(std::move(folder)) {
  const StoredManifest stored = decode_manifest(manifest, folder_);
  manifest_ = stored.contents;
  for (int each = 0; each < stored.world_size; ++each) {
    files_.push_back(Checkpoint::open(folder_of_rank(folder_ / stored.slices, each)));
  }
  own_ = rank % files_.size();
}

void Snapshot::check_shapes(const std::map<std::string, Shape>& shapes) const {
  if (manifest_.shapes == shapes) return;
  const auto [own, saved] =
      std::mismatch(shapes.begin(), shapes.end(), manifest_.shapes.begin(), manifest_.shapes.end());
  const bool is_own = saved == manifest_.shapes.end() || (own != shapes.end() && own->first < saved->first);
  throw CheckpointError(fmt::format(
      "{} and the model differ in {}. Use the model that it was saved from, and load_module_strict=False if its frozen "
      "parameters were left out.",
      printable(folder_.string()), in_quotes(is_own ? own->first : saved->first)));
}

void check_readable(std::string_view name, const Weight& values, DType dtype) {
  constexpr std::int64_t kValuesAtOnce = 1 << 20;
  const WeightLayout& layout = values.layout();
  if (layout.format.dtype != dtype && !can_cast(layout.format.dtype, dtype)) {
    throw CheckpointError(fmt::format("The checkpoint has {} as {}, which cannot become {}. Use another checkpoint.",
                                      in_quotes(name), dtype_name(layout.format.dtype), dtype_name(dtype)));
  }
  const std::int64_t count = element_count(layout.shape);
  std::vector<std::byte> buffer(std::min(count, kValuesAtOnce) * element_bytes(layout.format.dtype));
  for (std::int64_t first = 0; first < count; first += kValuesAtOnce) {
    values.read(first, std::min(kValuesAtOnce, count - first), buffer.data(), layout.format.dtype, {});
  }
}

const TensorInfo& Snapshot::tensor(const Checkpoint& file, const std::string& key, const Shape& shape) const {
  if (const TensorInfo* const found = file.find(key); found != nullptr && found->shape == shape) return *found;
  throw CheckpointError(fmt::format("{} lacks {}, or has it in another shape. Use another checkpoint.",
                                    printable(folder_.string()), in_quotes(key)));
}

Weight Snapshot::slice(const std::string& key, const Shape& shape, std::int64_t first, std::int64_t end) const {
  std::vector<Extent> extents;
  DType dtype = DType::kF32;
  const auto count = static_cast<int>(files_.size());
  for (int rank = 0; rank < count; ++rank) {
    const auto [begin, stop] = owned_range(shape, rank, count);
    const TensorInfo& saved = tensor(files_[rank], key, {stop - begin});
    if (rank > 0 && saved.format.dtype != dtype) tensor(files_[rank], key, {-1});
    dtype = saved.format.dtype;
    const std::int64_t from = std::max(begin, first);
    const std::int64_t values = std::min(stop, end) - from;
    const int width = element_bytes(dtype);
    if (values > 0) extents.push_back(file_extent(saved.file, saved.offset + (from - begin) * width, values * width));
  }
  return WeightStore({32 * kMiB}).add({key, {end - first}, {dtype}, WeightUse::kLookup}, extents);
}

}  // namespace headrace
