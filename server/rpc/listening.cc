#include "server/rpc/listening.h"

#include "core/status.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server_builder.h"
#include "transport/grpc/channel.h"

namespace paramd::server {

absl::StatusOr<std::unique_ptr<grpc::Server>> StartServer(
    const std::string& address, std::shared_ptr<grpc::ServerCredentials> credentials,
    const std::vector<grpc::Service*>& services, int& port) {
  [[maybe_unused]] static const bool kPluginsEnabled = [] {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    return true;
  }();
  grpc::ServerBuilder builder;
  transport::ConfigureServer(builder);
  builder.AddListeningPort(address, std::move(credentials), &port);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) return CannotListen(address);
  return server;
}

absl::Status CannotListen(const std::string& address) {
  return Unavailable("cannot listen on ", address,
                     ": the port is in use or not allowed, or the host is not this machine");
}

}  // namespace paramd::server
