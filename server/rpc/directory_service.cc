#include "server/rpc/directory_service.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "core/limits.h"
#include "core/mapping.h"
#include "core/snapshot/layout.h"
#include "core/status.h"
#include "core/text.h"
#include "paramd/v1/directory.grpc.pb.h"
#include "server/snapshot/ownership.h"
#include "transport/grpc/channel.h"

namespace paramd::server {
namespace {

constexpr std::uint64_t kContentBytes = kMiB;  // The most that one answer carries.

using ReadStream = grpc::ServerReaderWriter<v1::FileContent, v1::FileRead>;
using WriteStream = grpc::ServerReader<v1::FileWrite>;

absl::Status SendRange(File& file, const v1::FileRead& range, ReadStream& stream) {
  if (range.fresh()) file.ExpectFreshScan();
  v1::FileContent content;
  std::string& data = *content.mutable_data();
  for (std::uint64_t done = 0; done < range.bytes(); done += data.size()) {
    data.resize(std::min(kContentBytes, range.bytes() - done));
    RETURN_IF_ERROR(file.ReadAt(range.offset() + done, std::as_writable_bytes(std::span(data))));
    if (!stream.Write(content)) return absl::CancelledError("the caller has gone");
  }
  return absl::OkStatus();
}

// It has only one buffer, since all the shards of a cluster write at once. gRPC's own window keeps
// the network busy while the disk is.
absl::Status ReceiveFile(WriteStream& stream, std::uint64_t bytes, Sink& sink) {
  ASSIGN_OR_RETURN(const Buffer buffer, MapPrivate(sink.pace().part_bytes));
  const std::span<std::byte> part = buffer.view.HostBytes();
  std::uint64_t received = 0;
  for (v1::FileWrite message; stream.Read(&message);) {
    std::span<const std::byte> data = std::as_bytes(std::span(message.data()));
    if (data.size() > bytes - received) return InvalidArgument("it has over ", bytes, " bytes");
    while (!data.empty()) {
      const std::span<std::byte> room = part.subspan(received % part.size());
      const std::size_t count = std::min(room.size(), data.size());
      std::memcpy(room.data(), data.data(), count);
      data = data.subspan(count);
      received += count;
      if (count == room.size()) RETURN_IF_ERROR(sink.WritePart(received - part.size(), part));
    }
  }
  if (received < bytes) return InvalidArgument("it ends at ", received, " of ", bytes, " bytes");
  return sink.Finish(part.first(received % part.size()));
}

class DirectoryService final : public v1::SnapshotDirectory::Service {
 public:
  DirectoryService(std::filesystem::path root, std::string owner_file)
      : root_(std::move(root)), owner_file_(std::move(owner_file)) {}

  grpc::Status List(grpc::ServerContext* /*context*/, const v1::DirectoryListRequest* /*request*/,
                    v1::DirectoryListing* response) override {
    const absl::StatusOr<std::vector<std::string>> names = ListDirectory(root_);
    if (!names.ok()) return transport::ToGrpc(names.status());
    // Protobuf takes only UTF-8, and none of paramd's own names is changed by this.
    for (const std::string& name : *names) response->add_names(Printable(name));
    return grpc::Status::OK;
  }

  grpc::Status Read(grpc::ServerContext* /*context*/, ReadStream* stream) override {
    return transport::ToGrpc(ServeRead(*stream));
  }

  grpc::Status Write(grpc::ServerContext* /*context*/, WriteStream* stream,
                     v1::FileWritten* /*response*/) override {
    return transport::ToGrpc(ServeWrite(*stream));
  }

 private:
  // The path is built anew from valid names, so it cannot lead out of a job's pool.
  absl::StatusOr<std::filesystem::path> PoolFileAt(const std::string& path) const {
    const std::vector<std::string> names = absl::StrSplit(path, absl::MaxSplits('/', 3));
    const auto job = names.size() == 4 ? snapshot::UnescapeName(names[1]) : std::nullopt;
    if (job && snapshot::IsPoolFileName(names[3])) {
      ASSIGN_OR_RETURN(const auto paths, snapshot::JobPaths::Of(root_, *job));
      ASSIGN_OR_RETURN(std::filesystem::path file, paths.PoolFile(names[3]));
      if (file == root_ / path) return file;
    }
    return InvalidArgument(Quoted(path), " is not one of a job's tensor files");
  }

  absl::Status ServeRead(ReadStream& stream) const {
    v1::FileRead request;
    stream.Read(&request);
    std::filesystem::path path = root_ / snapshot::kIdFile;
    if (request.path() != snapshot::kIdFile) {
      ASSIGN_OR_RETURN(path, PoolFileAt(request.path()));
    }
    ASSIGN_OR_RETURN(File file, File::Open(path));
    ASSIGN_OR_RETURN(const std::uint64_t bytes, file.Size());
    ASSIGN_OR_RETURN(const std::int64_t modified, file.ModifiedUnixNs());
    v1::FileContent facts;
    facts.set_file_bytes(bytes);
    facts.set_modified_unix_ns(modified);
    stream.Write(facts);
    while (stream.Read(&request)) RETURN_IF_ERROR(SendRange(file, request, stream));
    return absl::OkStatus();
  }

  absl::Status ServeWrite(WriteStream& stream) const {
    v1::FileWrite first;
    stream.Read(&first);
    ASSIGN_OR_RETURN(const std::filesystem::path path, PoolFileAt(first.path()));
    RETURN_IF_ERROR(snapshot::CheckOwnerFile(root_, owner_file_));
    RETURN_IF_ERROR(CreateDirectories(ParentOf(path), Visibility::kPrivate));
    ASSIGN_OR_RETURN(const auto sink, StorageOf(path).Create(path, first.file_bytes()));
    MakePrivate(path);
    return ReceiveFile(stream, first.file_bytes(), *sink);
  }

  const std::filesystem::path root_;
  const std::string owner_file_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewDirectoryService(std::filesystem::path root,
                                                   std::string owner_file) {
  return std::make_unique<DirectoryService>(std::move(root), std::move(owner_file));
}

}  // namespace paramd::server
