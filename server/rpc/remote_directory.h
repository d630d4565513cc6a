#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "core/storage.h"
#include "transport/security/credentials.h"

namespace paramd::server {

// Mounts the snapshot directory that shard 0 serves, for as long as it lives. Through it a shard
// reads and creates tensor files, lists the top folder and reads the id. Thread-safe.
class RemoteDirectory {
 public:
  // Nothing is dialled until the directory is used.
  RemoteDirectory(const std::string& coordinator, transport::Credentials credentials,
                  std::uint32_t shard);
  ~RemoteDirectory();

  const std::filesystem::path& root() const { return mount_.root(); }

  // Makes the calls under way fail. The next use looks the coordinator's name up anew.
  void Disconnect();

 private:
  class Client;

  const std::unique_ptr<Client> client_;
  const Mount mount_;
};

}  // namespace paramd::server
