#include "server/rpc/rpc_server.h"

#include "core/status.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server_builder.h"
#include "server/security/cutoff.h"
#include "server/security/server_credentials.h"
#include "transport/grpc/channel.h"

namespace paramd::server {
namespace {

// Telling a stranger why it is refused takes a descriptor, so that is done only while the
// descriptor's number is below this. Later strangers are disconnected without a reason.
constexpr int kStrangersDescriptors = 64;

Listener::Handler AddEntrance(grpc::ServerBuilder& builder,
                              std::shared_ptr<grpc::ServerCredentials> credentials) {
  using Acceptor = grpc::experimental::ExternalConnectionAcceptor;
  const std::shared_ptr<Acceptor> acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
  return [acceptor](int connection) {
    Acceptor::NewConnectionParameters parameters;
    parameters.fd = connection;
    acceptor->HandleNewConnection(&parameters);
  };
}

Listener::Handler AddGuardedEntrance(grpc::ServerBuilder& builder, Gate& gate) {
  if (gate.checks_tokens()) {
    std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> cutoff;
    cutoff.push_back(NewCutoff(gate));
    builder.experimental().SetInterceptorCreators(std::move(cutoff));
  }
  return [&gate, admit = AddEntrance(builder, GuardedBy(gate)),
          refuse = AddEntrance(builder, RefusingStrangers(gate))](int connection) {
    if (!gate.IsStranger(connection)) return admit(connection);
    if (connection < kStrangersDescriptors) return refuse(connection);
    gate.CountRefusal();
    close(connection);
  };
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const std::string& address, const std::vector<grpc::Service*>& services, Gate* gate) {
  [[maybe_unused]] static const bool kPluginsEnabled = [] {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    return true;
  }();
  std::unique_ptr<RpcServer> self(new RpcServer());
  ASSIGN_OR_RETURN(self->listener_, Listener::Open(address));
  grpc::ServerBuilder builder;
  transport::ConfigureServer(builder);
  Listener::Handler enter = gate != nullptr
                                ? AddGuardedEntrance(builder, *gate)
                                : AddEntrance(builder, grpc::InsecureServerCredentials());
  for (grpc::Service* service : services) builder.RegisterService(service);
  self->server_ = builder.BuildAndStart();
  if (!self->server_) return CannotListen(address);
  self->listener_->Start(std::move(enter));
  return self;
}

RpcServer::~RpcServer() {
  listener_.reset();
  // Streams never end by themselves, so the deadline only gives last messages time to leave.
  if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
}

}  // namespace paramd::server
