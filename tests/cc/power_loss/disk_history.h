// What a directory tree has held, what of it was synced, and so what a power cut could leave.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/unique_fd.h"

namespace paramd::test {

// Counts the changes and syncs so far.
using Moment = std::size_t;

// A tree, by relative path. A directory has no content.
using Image = std::map<std::filesystem::path, std::optional<std::string>>;

// The chance that each unsynced change has reached the disk, independently of all others.
struct Luck {
  double names = 0;
  double data = 0;  // The chance for each sector, and for a file's size.
  std::uint32_t seed = 0;
};

// It assumes only what POSIX promises: syncing a file saves its data but not its name, syncing a
// directory saves its own entries, and an entry is replaced whole or not at all.
//
// It learns of changes by looking at the real tree, so it cannot misread a system call.
class DiskHistory {
 public:
  // `root` is empty, and counts as durable.
  explicit DiskHistory(std::filesystem::path root);

  // Notes whatever has changed since the last look.
  void Look();
  // Notes that the file or directory is durable, as it was at the last look.
  void Sync(int fd);

  Moment now() const { return now_; }
  Image AfterPowerCut(Moment moment, const Luck& luck) const;

 private:
  struct Version {
    Moment since = 0;
    std::string data;                      // Set for a file.
    std::map<std::string, ino_t> entries;  // Set for a directory.
  };

  struct Node {
    UniqueFd pin;  // Keeps the inode's number from being used again.
    bool is_directory = false;
    std::vector<Version> versions = {{}};
    std::vector<Moment> syncs = {0};
  };

  class Cut;

  ino_t LookAt(const std::filesystem::path& path, Moment moment);

  const std::filesystem::path root_;
  std::map<ino_t, Node> nodes_;
  Moment now_ = 0;
  ino_t root_inode_;
};

// Creates `directory` with the image in it.
void WriteImage(const Image& image, const std::filesystem::path& directory);

}  // namespace paramd::test
