#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "grpcpp/impl/service_type.h"

namespace paramd::server {

// The paramd.v1.SnapshotDirectory service, for the directory `root` of a file system. It creates
// files only while that has `owner_file`. It must outlive the server that it is registered with.
std::unique_ptr<grpc::Service> NewDirectoryService(std::filesystem::path root,
                                                   std::string owner_file);

}  // namespace paramd::server
