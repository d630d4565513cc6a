#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"

namespace paramd::server {

// One daemon's own directory, locked against other daemons for as long as this lives.
class DataDir {
 public:
  static absl::StatusOr<DataDir> Open(const std::filesystem::path& path);

  std::filesystem::path catalog() const { return path_ / "catalog"; }
  std::filesystem::path snapshots() const { return path_ / "snapshots"; }

  // Two processes that run at the same time never have the same one, even on different hosts.
  std::string lock_id() const;

  // The highest cluster epoch that the daemon has been in, or 0. A full or damaged disk may lose it
  // over a restart. That is harmless, since epochs also differ by their random ids.
  std::uint64_t epoch() const { return epoch_; }
  void SetEpoch(std::uint64_t epoch);

 private:
  DataDir() = default;

  std::filesystem::path path_;
  UniqueFd lock_;
  std::uint64_t epoch_ = 0;
};

}  // namespace paramd::server
