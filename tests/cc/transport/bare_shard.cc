// A shard without a coordinator, in a process of its own: `bare_shard DEVICE TRANSPORT...`.
//
// It prints its address. Then it runs the commands on its standard input, one on each line in
// base64, and prints their answers likewise.
#include <iostream>

#include "absl/strings/escaping.h"
#include "core/gpu.h"
#include "core/host_device.h"
#include "core/limits.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/shard/shard.h"
#include "transport/grpc/channel.h"
#include "transport/service.h"

namespace paramd {
namespace {

void Serve(DeviceId device, const std::set<transport::Kind>& offered) {
  constexpr std::uint64_t kMoreThanAnyGpu = 4096 * kGiB;
  server::Shard shard(0, device.is_host() ? NewHostDevice(2) : OpenGpu(device.index).value(),
                      {.gpu = device.is_host() ? 0 : kMoreThanAnyGpu, .host = kGiB},
                      /*snapshot_bytes=*/0);
  transport::PortRegistry ports(shard.device(), offered);
  transport::Admission admission;
  const std::unique_ptr<grpc::Service> service = transport::NewShardService(
      shard, ports, admission, /*may_write=*/[](const auto&) { return true; });
  grpc::ServerBuilder builder;
  transport::ConfigureServer(builder);
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(service.get());
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  std::cout << "127.0.0.1:" << port << '\n' << std::flush;

  for (std::string line, bytes; std::getline(std::cin, line);) {
    v1::Command command;
    PARAMD_CHECK(absl::Base64Unescape(line, &bytes) && command.ParseFromString(bytes));
    std::cout << absl::Base64Escape(shard.Start(command, {})().SerializeAsString()) << '\n'
              << std::flush;
  }
  server->Shutdown(std::chrono::system_clock::now());
}

}  // namespace
}  // namespace paramd

int main(int argc, char** argv) {
  std::set<paramd::transport::Kind> offered;
  for (int i = 2; i < argc; ++i) offered.insert(paramd::transport::ParseKind(argv[i]).value());
  paramd::Serve(paramd::DeviceId::Parse(argv[1]).value(), offered);
}
