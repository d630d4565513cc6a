#include "server/monitoring/exporter.h"

#include <microhttpd.h>

#include <string_view>

#include "core/status.h"
#include "prometheus/text_serializer.h"
#include "server/rpc/addresses.h"
#include "server/rpc/listening.h"

namespace paramd::server {
namespace {

constexpr unsigned kIdleSeconds = 10;

MHD_Result Reply(MHD_Connection* connection, unsigned code, std::string body) {
  MHD_Response* const response =
      MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
  const MHD_Result queued = MHD_queue_response(connection, code, response);
  MHD_destroy_response(response);
  return queued;
}

MHD_Result Answer(void* read, MHD_Connection* connection, const char* path, const char* /*method*/,
                  const char* /*version*/, const char* /*body*/, std::size_t* /*body_bytes*/,
                  void** /*state*/) {
  if (std::string_view(path) != "/metrics") {
    return Reply(connection, MHD_HTTP_NOT_FOUND, "There is only /metrics.\n");
  }
  const Readings readings = (*static_cast<Exporter::Read*>(read))();
  return Reply(connection, MHD_HTTP_OK,
               prometheus::TextSerializer().Serialize(ToMetrics(readings)));
}

// Null if it cannot listen.
MHD_Daemon* Serve(const sockaddr_storage& address, Exporter::Read& read) {
  unsigned flags = MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC;
  if (address.ss_family == AF_INET6) flags |= MHD_USE_DUAL_STACK;
  return MHD_start_daemon(flags, /*port=*/0, nullptr, nullptr, Answer, &read, MHD_OPTION_SOCK_ADDR,
                          &address, MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Listen(const std::string& address, Read read) {
  ASSIGN_OR_RETURN(const std::vector<sockaddr_storage> candidates, Resolve(address));
  std::unique_ptr<Exporter> exporter(new Exporter(std::move(read)));
  for (const sockaddr_storage& candidate : candidates) {
    exporter->server_ = Serve(candidate, exporter->read_);
    if (exporter->server_ != nullptr) return exporter;
  }
  if (address.starts_with("[::]:")) {  // As in gRPC, it also does on a kernel without IPv6.
    auto fallback = Listen("0.0.0.0" + address.substr(address.rfind(':')), exporter->read_);
    if (fallback.ok()) return fallback;
  }
  return CannotListen(address);
}

Exporter::~Exporter() {
  if (server_ != nullptr) MHD_stop_daemon(server_);
}

int Exporter::port() const { return MHD_get_daemon_info(server_, MHD_DAEMON_INFO_BIND_PORT)->port; }

}  // namespace paramd::server
