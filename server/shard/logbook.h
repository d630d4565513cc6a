#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"

namespace paramd::server {

// Some bytes in a file of memory, which a process that is killed at any moment leaves either as
// they were or as it meant them to be. Not thread-safe.
class Logbook {
 public:
  static absl::StatusOr<Logbook> Create();
  static absl::StatusOr<Logbook> Adopt(UniqueFd fd);

  int fd() const { return fd_.get(); }

  // After a failure the contents are as they were.
  absl::Status Replace(const std::string& bytes);
  absl::Status Append(const std::string& bytes);
  absl::StatusOr<std::string> Read() const;

 private:
  // Where the contents lie. The file starts with this, and writing it is what makes a change count.
  struct Place {
    std::uint64_t offset = sizeof(Place);
    std::uint64_t size = 0;

    std::uint64_t end() const { return offset + size; }
  };

  explicit Logbook(UniqueFd fd) : fd_(std::move(fd)) {}

  absl::Status WriteThenMove(const std::string& bytes, std::uint64_t at, const Place& place);

  UniqueFd fd_;
  Place place_;
};

}  // namespace paramd::server
