#include "server/monitoring/exporter.h"

#include <microhttpd.h>

#include <string_view>

#include "core/status.h"
#include "prometheus/text_serializer.h"
#include "transport/addresses.h"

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

}  // namespace

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Listen(const std::string& address, Read read) {
  std::unique_ptr<Exporter> exporter(new Exporter(std::move(read)));
  ASSIGN_OR_RETURN(exporter->listener_, Listener::Open(address));
  exporter->server_ = MHD_start_daemon(
      unsigned{MHD_USE_AUTO_INTERNAL_THREAD} | MHD_USE_ITC | MHD_USE_NO_LISTEN_SOCKET, /*port=*/0,
      nullptr, nullptr, Answer, &exporter->read_, MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds,
      MHD_OPTION_END);
  if (exporter->server_ == nullptr) return CannotListen(address);
  exporter->listener_->Start([server = exporter->server_](int connection) {
    if (const auto peer = transport::RemoteEnd(connection); peer.ok()) {
      // If this fails, it closes the connection itself.
      MHD_add_connection(server, connection, peer->get(), peer->length());
    } else {
      close(connection);
    }
  });
  return exporter;
}

Exporter::~Exporter() {
  listener_.reset();
  if (server_ != nullptr) MHD_stop_daemon(server_);
}

}  // namespace paramd::server
