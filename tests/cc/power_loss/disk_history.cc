#include "tests/cc/power_loss/disk_history.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <set>
#include <span>

#include "core/file.h"
#include "core/limits.h"
#include "core/status.h"

namespace paramd::test {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kSectorBytes = 512;

}  // namespace

// Builds one image.
class DiskHistory::Cut {
 public:
  Cut(const DiskHistory& history, Moment moment, const Luck& luck)
      : history_(history), moment_(moment), luck_(luck), random_(luck.seed) {}

  void AddEntries(const Node& directory, const fs::path& path, Image& image) {
    const std::span<const Version> versions = Candidates(directory);
    std::set<std::string> names;
    for (const Version& version : versions) {
      for (const auto& entry : version.entries) names.insert(entry.first);
    }
    for (const std::string& name : names) {
      const std::optional<ino_t> inode = Survivor(versions, luck_.names, [&](const Version& each) {
        const auto entry = each.entries.find(name);
        return entry == each.entries.end() ? std::nullopt : std::optional(entry->second);
      });
      if (!inode) continue;
      const Node& node = history_.nodes_.at(*inode);
      image[path / name] = node.is_directory ? std::nullopt : std::optional(DataOf(node));
      if (node.is_directory) AddEntries(node, path / name, image);
    }
  }

 private:
  // The version that was last synced, and those that followed it before the cut.
  std::span<const Version> Candidates(const Node& node) const {
    const Moment synced = *std::prev(std::ranges::upper_bound(node.syncs, moment_));
    return {std::prev(std::ranges::upper_bound(node.versions, synced, {}, &Version::since)),
            std::ranges::upper_bound(node.versions, moment_, {}, &Version::since)};
  }

  // Returns one part of a node, as of the last change to it that reached the disk.
  template <typename Part>
  std::invoke_result_t<Part, Version> Survivor(std::span<const Version> versions, double chance,
                                               const Part& part) {
    std::size_t last = 0;
    for (std::size_t i = 1; i < versions.size(); ++i) {
      const bool changed = part(versions[i]) != part(versions[i - 1]);
      if (changed && std::bernoulli_distribution(chance)(random_)) last = i;
    }
    return part(versions[last]);
  }

  std::string DataOf(const Node& file) {
    const std::span<const Version> versions = Candidates(file);
    const std::size_t size =
        Survivor(versions, luck_.data, [](const Version& each) { return each.data.size(); });
    std::string data;
    while (data.size() < size) {
      data += Survivor(versions, luck_.data, [at = data.size()](const Version& each) {
        std::string sector = each.data.substr(std::min(at, each.data.size()), kSectorBytes);
        sector.resize(kSectorBytes);
        return sector;
      });
    }
    data.resize(size);
    return data;
  }

  const DiskHistory& history_;
  const Moment moment_;
  const Luck luck_;
  std::mt19937 random_;
};

DiskHistory::DiskHistory(fs::path root) : root_(std::move(root)), root_inode_(LookAt(root_, 0)) {}

void DiskHistory::Look() { LookAt(root_, now_ + 1); }

ino_t DiskHistory::LookAt(const fs::path& path, Moment moment) {
  struct stat facts = {};
  PARAMD_CHECK(lstat(path.c_str(), &facts) == 0);
  Node& node = nodes_[facts.st_ino];
  if (!node.pin.valid()) node.pin = UniqueFd(open(path.c_str(), O_PATH | O_CLOEXEC));
  node.is_directory = S_ISDIR(facts.st_mode);

  Version seen{.since = moment};
  if (node.is_directory) {
    const std::vector<std::string> names = ListDirectory(path).value();
    for (const std::string& name : names) seen.entries[name] = LookAt(path / name, moment);
  } else {
    seen.data = ReadFile(path, kMiB).value();
  }
  if (seen.data != node.versions.back().data || seen.entries != node.versions.back().entries) {
    node.versions.push_back(std::move(seen));
    now_ = moment;
  }
  return facts.st_ino;
}

void DiskHistory::Sync(int fd) {
  struct stat facts = {};
  PARAMD_CHECK(fstat(fd, &facts) == 0);
  nodes_.at(facts.st_ino).syncs.push_back(++now_);
}

Image DiskHistory::AfterPowerCut(Moment moment, const Luck& luck) const {
  Image image;
  Cut(*this, moment, luck).AddEntries(nodes_.at(root_inode_), "", image);
  return image;
}

void WriteImage(const Image& image, const fs::path& directory) {
  fs::create_directory(directory);
  for (const auto& [path, content] : image) {  // A directory sorts before what it holds.
    if (content) {
      std::ofstream(directory / path, std::ios::binary) << *content;
    } else {
      fs::create_directory(directory / path);
    }
  }
}

}  // namespace paramd::test
