#include "server/rpc/remote_directory.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <optional>
#include <stop_token>
#include <utility>

#include "core/limits.h"
#include "core/mutex.h"
#include "core/status.h"
#include "core/text.h"
#include "grpcpp/channel.h"
#include "paramd/v1/directory.grpc.pb.h"
#include "transport/grpc/channel.h"

namespace paramd::server {
namespace {

// A connection of its own keeps the files' bytes from delaying the coordinator's commands.
struct DirectoryConnection {
  std::shared_ptr<grpc::Channel> channel;
  std::stop_source ended;
};

// What one call needs. It is cancelled when its connection ends.
class DirectoryCall {
 public:
  DirectoryCall(const DirectoryConnection& connection, std::filesystem::path path)
      : path_(std::move(path)),
        stub_(connection.channel),
        cancel_(connection.ended.get_token(), [this] { context_.TryCancel(); }) {}

  const std::filesystem::path& path() const { return path_; }
  v1::SnapshotDirectory::Stub& stub() { return stub_; }
  grpc::ClientContext& context() { return context_; }

  // The server's errors name the file as shard 0 sees it, but those of the connection name none.
  absl::Status Explain(const grpc::Status& status) const {
    return Annotate(transport::FromGrpc(status), "through shard 0, " + Printable(path_));
  }

 private:
  const std::filesystem::path path_;
  v1::SnapshotDirectory::Stub stub_;
  grpc::ClientContext context_;
  std::stop_callback<std::function<void()>> cancel_;
};

class RemoteSource final : public paramd::Source {
 public:
  RemoteSource(const DirectoryConnection& connection, const std::filesystem::path& path)
      : call_(connection, path), stream_(call_.stub().Read(&call_.context())) {}
  ~RemoteSource() override {
    if (!failure_.ok()) return;
    call_.context().TryCancel();
    stream_->Finish();
  }

  absl::Status Open(const std::string& relative_path) {
    v1::FileRead request;
    request.set_path(relative_path);
    stream_->Write(request);
    return stream_->Read(&facts_) ? absl::OkStatus() : Fail();
  }

  const std::filesystem::path& path() const override { return call_.path(); }
  absl::StatusOr<std::uint64_t> Size() const override { return facts_.file_bytes(); }
  absl::StatusOr<std::int64_t> ModifiedUnixNs() const override { return facts_.modified_unix_ns(); }
  void ExpectFreshScan() override { scan_begins_ = true; }

  absl::Status ReadAt(std::uint64_t offset, std::span<std::byte> into) override {
    RETURN_IF_ERROR(failure_);
    if (scan_begins_ || offset != next_ || into.size() > end_ - next_) {
      RETURN_IF_ERROR(Request(offset, into.size()));
    }
    while (!into.empty()) {
      if (unread_.empty()) RETURN_IF_ERROR(Receive());
      const std::size_t count = std::min(into.size(), unread_.size());
      std::memcpy(into.data(), unread_.data(), count);
      into = into.subspan(count);
      unread_ = unread_.subspan(count);
      next_ += count;
    }
    return absl::OkStatus();
  }

 private:
  // A scan asks for the rest of the file at once, so that it waits for no more round trips.
  absl::Status Request(std::uint64_t offset, std::uint64_t bytes) {
    while ((next_ += std::exchange(unread_, {}).size()) < end_) RETURN_IF_ERROR(Receive());
    v1::FileRead request;
    request.set_offset(offset);
    request.set_fresh(std::exchange(scan_begins_, false));
    const std::uint64_t rest = facts_.file_bytes() - std::min(offset, facts_.file_bytes());
    request.set_bytes(request.fresh() ? std::max(bytes, rest) : bytes);
    stream_->Write(request);  // If this fails, so does the next read.
    next_ = offset;
    end_ = offset + request.bytes();
    return absl::OkStatus();
  }

  absl::Status Receive() {
    if (!stream_->Read(&content_)) return Fail();
    unread_ = std::as_bytes(std::span(content_.data()));
    return absl::OkStatus();
  }

  absl::Status Fail() {
    failure_ = call_.Explain(stream_->Finish());
    failure_.Update(Unavailable("shard 0 has closed ", Printable(path())));
    return failure_;
  }

  DirectoryCall call_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::FileRead, v1::FileContent>> stream_;
  absl::Status failure_;  // Why the stream has finished.
  v1::FileContent facts_;
  v1::FileContent content_;
  // The bytes [next_, end_) were asked for and not yet taken. The first of them have arrived.
  std::uint64_t next_ = 0;
  std::uint64_t end_ = 0;
  std::span<const std::byte> unread_;
  bool scan_begins_ = false;
};

class RemoteSink final : public Sink {
 public:
  RemoteSink(const DirectoryConnection& connection, const std::filesystem::path& path)
      : call_(connection, path), stream_(call_.stub().Write(&call_.context(), &written_)) {}
  ~RemoteSink() override {
    if (outcome_) return;
    call_.context().TryCancel();
    stream_->Finish();
  }

  absl::Status Send(const v1::FileWrite& message) {
    if (!outcome_ && stream_->Write(message)) return absl::OkStatus();
    absl::Status status = End();
    status.Update(Unavailable("shard 0 has closed ", Printable(call_.path())));
    return status;
  }

  Pace pace() const override { return {.part_bytes = 2 * kMiB, .threads = 1, .queued_parts = 3}; }

  absl::Status WritePart(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    part_.mutable_data()->assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return Send(part_);
  }

  absl::Status Finish(std::span<const std::byte> rest) override {
    RETURN_IF_ERROR(WritePart(0, rest));
    stream_->WritesDone();
    return End();
  }

 private:
  absl::Status End() {
    if (!outcome_) outcome_ = call_.Explain(stream_->Finish());
    return *outcome_;
  }

  DirectoryCall call_;
  v1::FileWritten written_;
  std::unique_ptr<grpc::ClientWriter<v1::FileWrite>> stream_;
  v1::FileWrite part_;
  std::optional<absl::Status> outcome_;  // It is set once the stream has finished.
};

// The shard's index is in it, since the daemons of a test share a process, and so its mounts.
std::filesystem::path RemoteRoot(const std::string& coordinator, std::uint32_t shard) {
  return absl::StrCat("paramd://shard-", shard, "@", coordinator);
}

}  // namespace

class RemoteDirectory::Client final : public Storage {
 public:
  Client(Path root, std::string coordinator, transport::Credentials credentials)
      : root_(std::move(root)),
        coordinator_(std::move(coordinator)),
        credentials_(std::move(credentials)) {}

  const Path& root() const { return root_; }

  void Disconnect() {
    const MutexLock lock(mutex_);
    std::exchange(connection_, {}).ended.request_stop();
  }

  bool is_file_system() const override { return false; }

  absl::StatusOr<std::unique_ptr<paramd::Source>> Open(const Path& path) const override {
    ASSIGN_OR_RETURN(const DirectoryConnection connection, Connect());
    auto source = std::make_unique<RemoteSource>(connection, path);
    RETURN_IF_ERROR(source->Open(Relative(path)));
    return source;
  }

  absl::StatusOr<std::string> ReadFile(const Path& path, std::size_t max_bytes) const override {
    ASSIGN_OR_RETURN(const std::unique_ptr<paramd::Source> file, Open(path));
    ASSIGN_OR_RETURN(const std::uint64_t bytes, file->Size());
    if (bytes > max_bytes) return absl::OutOfRangeError(Printable(path) + " is too large");
    std::string content(bytes, '\0');
    RETURN_IF_ERROR(file->ReadAt(0, std::as_writable_bytes(std::span(content))));
    return content;
  }

  absl::StatusOr<std::vector<std::string>> ListDirectory(const Path& path) const override {
    if (path != root_) return Refuse(path);
    ASSIGN_OR_RETURN(const DirectoryConnection connection, Connect());
    DirectoryCall call(connection, path);
    v1::DirectoryListing listing;
    RETURN_IF_ERROR(call.Explain(call.stub().List(&call.context(), {}, &listing)));
    return std::vector(listing.names().begin(), listing.names().end());
  }

  absl::StatusOr<std::unique_ptr<Sink>> Create(const Path& path,
                                               std::uint64_t bytes) const override {
    ASSIGN_OR_RETURN(const DirectoryConnection connection, Connect());
    auto sink = std::make_unique<RemoteSink>(connection, path);
    v1::FileWrite first;
    first.set_path(Relative(path));
    first.set_file_bytes(bytes);
    RETURN_IF_ERROR(sink->Send(first));
    return sink;
  }

  // Shard 0 creates and syncs a file's directories with the file.
  absl::Status CreateDirectories(const Path& /*path*/, Visibility /*visibility*/) const override {
    return absl::OkStatus();
  }
  absl::Status SyncDirectory(const Path& /*path*/) const override { return absl::OkStatus(); }

  // Only the directory's owner may do these.
  absl::Status Probe(const Path& root) const override { return Refuse(root); }
  absl::StatusOr<bool> Exists(const Path& path) const override { return Refuse(path); }
  absl::Status WriteFileAtomically(const Path& path, const std::string& /*content*/,
                                   const Permit& /*permit*/) const override {
    return Refuse(path);
  }
  absl::Status Remove(const Path& path) const override { return Refuse(path); }
  absl::Status RemoveUnfinished(const Path& directory, const Permit& /*permit*/) const override {
    return Refuse(directory);
  }

 private:
  static absl::Status Refuse(const Path& path) {
    return PermissionDenied("only shard 0 can do that to ", Printable(path));
  }

  std::string Relative(const Path& path) const { return path.lexically_relative(root_); }

  absl::StatusOr<DirectoryConnection> Connect() const {
    const MutexLock lock(mutex_);
    if (!connection_.channel) {
      ASSIGN_OR_RETURN(connection_.channel, transport::NewChannel(coordinator_, credentials_));
    }
    return connection_;
  }

  const Path root_;
  const std::string coordinator_;
  const transport::Credentials credentials_;
  mutable Mutex mutex_;
  mutable DirectoryConnection connection_ ABSL_GUARDED_BY(mutex_);
};

RemoteDirectory::RemoteDirectory(const std::string& coordinator, transport::Credentials credentials,
                                 std::uint32_t shard)
    : client_(std::make_unique<Client>(RemoteRoot(coordinator, shard), coordinator,
                                       std::move(credentials))),
      mount_(client_->root(), *client_) {}

RemoteDirectory::~RemoteDirectory() = default;

void RemoteDirectory::Disconnect() { client_->Disconnect(); }

}  // namespace paramd::server
