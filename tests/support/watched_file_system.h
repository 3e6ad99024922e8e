// The local file system, with a hook before each request.
#pragma once

#include <functional>
#include <string_view>

#include "headrace/file_system.h"

namespace headrace::testing {

class WatchedFileSystem final : public FileSystem {
 public:
  using Path = std::filesystem::path;

  // Called from any thread, and may throw.
  std::function<void(std::string_view action)> before_change = [](std::string_view) {};
  std::function<void(std::uint64_t offset)> before_read = [](std::uint64_t) {};
  bool has_links = true;

  FileKind kind(const Path& path) const override { return real_.kind(path); }
  std::vector<std::string> list(const Path& folder) const override { return real_.list(folder); }
  std::shared_ptr<File> open(const Path& path) const override {
    return std::make_shared<Watched>(*this, real_.open(path));
  }
  std::shared_ptr<WritableFile> create(const Path& path) override {
    return std::make_shared<Watched>(*this, changing("create").create(path));
  }
  std::shared_ptr<WritableFile> create_unnamed(const Path& folder) override {
    return std::make_shared<Watched>(*this, changing("create").create_unnamed(folder));
  }
  void create_folders(const Path& folder) override { changing("create folders").create_folders(folder); }
  void rename(const Path& from, const Path& to) override { changing("rename").rename(from, to); }
  bool try_link(const Path& from, const Path& to) override { return has_links && changing("link").try_link(from, to); }
  std::shared_ptr<void> try_lock(const Path& folder) override { return real_.try_lock(folder); }
  void remove(const Path& path) override { changing("remove").remove(path); }
  void sync_folder(const Path& /*folder*/) override { changing("sync folder"); }

 private:
  // Syncing is only reported: nothing here outlives the machine.
  class Watched final : public WritableFile {
   public:
    Watched(const WatchedFileSystem& owner, std::shared_ptr<File> file) : owner_(owner), file_(std::move(file)) {}

    const Path& path() const override { return file_->path(); }
    std::uint64_t size_bytes() const override { return file_->size_bytes(); }
    std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer, Transfer transfer) const override {
      owner_.before_read(offset);
      return file_->read_some(offset, buffer, transfer);
    }
    void check_unchanged() const override { file_->check_unchanged(); }
    bool is_replaced() const override { return file_->is_replaced(); }
    bool is_cached(std::uint64_t offset, std::uint64_t bytes) const override { return file_->is_cached(offset, bytes); }
    void write(std::uint64_t offset, std::span<const std::byte> data, Transfer transfer) override {
      changing("write").write(offset, data, transfer);
    }
    void reserve(std::uint64_t offset, std::uint64_t bytes) override { changing("reserve").reserve(offset, bytes); }
    void sync() override { changing("sync"); }

   private:
    WritableFile& changing(std::string_view action) const {
      owner_.before_change(action);
      return dynamic_cast<WritableFile&>(*file_);
    }

    const WatchedFileSystem& owner_;
    std::shared_ptr<File> file_;
  };

  FileSystem& changing(std::string_view action) const {
    before_change(action);
    return real_;
  }

  FileSystem& real_ = local_file_system();
};

}  // namespace headrace::testing
