#include "client/job.h"

#include "client/connection.h"
#include "client/contents.h"
#include "client/fork_guard.h"
#include "core/dtype.h"
#include "core/host_device.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {

class Job::Impl {
 public:
  static absl::StatusOr<std::unique_ptr<Impl>> Connect(JobOptions options,
                                                       const v1::JobSpec* wanted) {
    RETURN_IF_ERROR(ValidateName("job", options.name));
    RETURN_IF_ERROR(ValidateRank(options.rank, options.world_size));
    if (!options.device) options.device = NewHostDevice();
    RETURN_IF_ERROR(transport::ValidateTransport(options.transport, options.device->id()));
    ASSIGN_OR_RETURN(Admin admin, Admin::Connect(options.address, options.patience));
    auto impl = std::make_unique<Impl>();
    const auto connection = std::make_shared<Connection>(std::move(admin), options);
    RETURN_IF_ERROR(connection->session().Explain(connection->Attach(options, wanted, impl->spec)));
    impl->options = std::move(options);
    impl->trains = wanted != nullptr && wanted->optimizer() != v1::NO_OPTIMIZER;
    impl->created = connection->creator();
    impl->routes = connection->router().routes();
    const MutexLock lock(impl->mutex_);
    impl->connection_ = connection;
    return impl;
  }

  // Runs `body` on the connection, which stays alive even if another thread closes the job.
  template <typename Body>
  auto With(const Body& body) -> std::invoke_result_t<Body, Connection&> {
    RETURN_IF_ERROR(CheckNotForked());
    const std::shared_ptr<Connection> connection = Current();
    if (!connection) return Closed();
    auto result = body(*connection);
    if (result.ok()) return result;
    if constexpr (requires { result.status(); }) {
      return connection->session().Explain(result.status());
    } else {
      return connection->session().Explain(result);
    }
  }

  absl::Status CheckTrains() const {
    if (trains) return absl::OkStatus();
    return FailedPrecondition("job ", Quoted(options.name), " was attached without an optimizer");
  }

  void Close() {
    if (!CheckNotForked().ok()) return;
    std::shared_ptr<Connection> connection;
    {
      const MutexLock lock(mutex_);
      connection = std::exchange(connection_, nullptr);
      if (!connection) return;
      last_view_ = connection->session().view();
      last_traffic_ = connection->traffic();
    }
    connection->session().Detach(connection->slot().in_mid_step(), Closed());
  }

  // In a forked child a lock may be held for ever, so there these give nothing.
  JobView view() const {
    if (!CheckNotForked().ok()) return std::make_shared<v1::JobView>();
    const MutexLock lock(mutex_);
    return connection_ ? connection_->session().view() : last_view_;
  }

  bool in_mid_step() const {
    const std::shared_ptr<Connection> connection = CheckNotForked().ok() ? Current() : nullptr;
    return connection && connection->slot().in_mid_step();
  }

  Traffic traffic() const {
    if (!CheckNotForked().ok()) return {};
    const MutexLock lock(mutex_);
    return connection_ ? connection_->traffic() : last_traffic_;
  }

  JobOptions options;
  v1::JobSpec spec;
  bool trains = false;
  bool created = false;
  std::vector<v1::Route> routes;

 private:
  std::shared_ptr<Connection> Current() const {
    const MutexLock lock(mutex_);
    return connection_;
  }

  absl::Status Closed() const {
    return FailedPrecondition("job ", Quoted(options.name), " was closed; attach again to use it");
  }

  mutable Mutex mutex_;
  std::shared_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);
  JobView last_view_ ABSL_GUARDED_BY(mutex_);
  Traffic last_traffic_ ABSL_GUARDED_BY(mutex_);
};

Job::Job(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Job::~Job() {
  Close();
  // NOLINTNEXTLINE(bugprone-unused-return-value): it is the parent's, so it is leaked.
  if (!CheckNotForked().ok()) impl_.release();
}

absl::StatusOr<std::unique_ptr<Job>> Job::Attach(JobOptions options, const v1::JobSpec& spec,
                                                 const Contents& initial) {
  RETURN_IF_ERROR(ValidateSpec(spec));
  RETURN_IF_ERROR(ValidateContents(spec, initial));
  ASSIGN_OR_RETURN(std::unique_ptr<Impl> impl, Impl::Connect(std::move(options), &spec));
  std::unique_ptr<Job> job(new Job(std::move(impl)));
  if (!job->created()) return job;
  RETURN_IF_ERROR(CheckComplete(spec, initial));
  RETURN_IF_ERROR(
      job->impl_->With([&](Connection& connection) { return connection.Create(initial); }));
  return job;
}

absl::StatusOr<std::unique_ptr<Job>> Job::Open(JobOptions options) {
  options.resume = true;
  ASSIGN_OR_RETURN(std::unique_ptr<Impl> impl, Impl::Connect(std::move(options), nullptr));
  return std::unique_ptr<Job>(new Job(std::move(impl)));
}

absl::StatusOr<Buffer> Job::Fetch(TensorId tensor, Stream* stream) {
  RETURN_IF_ERROR(PartDType(spec(), tensor, v1::WEIGHT).status());
  return impl_->With([&](Connection& connection) -> absl::StatusOr<Buffer> {
    if (impl_->trains) RETURN_IF_ERROR(connection.slot().Claim());
    return connection.fetcher().Fetch(tensor, connection.slot().holds_step(), stream);
  });
}

absl::Status Job::Scatter(TensorId tensor, v1::DType dtype, Buffer gradient, Stream* stream) {
  RETURN_IF_ERROR(impl_->CheckTrains());
  TensorData data{tensor, v1::WEIGHT, dtype, std::move(gradient)};
  RETURN_IF_ERROR(ValidateData(spec(), data, impl_->options.device->id()));
  if (!TensorOf(spec(), tensor).trainable()) {
    return InvalidArgument(Quoted(TensorOf(spec(), tensor).name()),
                           " is frozen, and takes no gradient");
  }
  return impl_->With(
      [&](Connection& connection) { return connection.slot().Scatter(std::move(data), stream); });
}

absl::Status Job::Discard() {
  return impl_->With([](Connection& connection) { return connection.slot().Discard(); });
}

absl::Status Job::Abandon() {
  return impl_->With([](Connection& connection) { return connection.slot().Abandon(); });
}

absl::StatusOr<v1::StepOutcome> Job::Step(const SlotReport& report) {
  RETURN_IF_ERROR(impl_->CheckTrains());
  return impl_->With([&](Connection& connection) { return connection.Step(report); });
}

absl::Status Job::WhileHeld(const std::function<absl::Status()>& body) {
  return impl_->With([&](Connection& connection) { return connection.WhileHeld(body); });
}

absl::Status Job::Read(const std::vector<TensorData>& into) {
  for (const TensorData& data : into) {
    RETURN_IF_ERROR(ValidateData(spec(), data, impl_->options.device->id()));
    const v1::DType kept = PartDType(spec(), data.tensor, data.part).value();
    if (data.dtype != kept) {
      return InvalidArgument("that part of ", Quoted(TensorOf(spec(), data.tensor).name()), " is ",
                             DTypeName(kept), ", not ", DTypeName(data.dtype));
    }
  }
  return impl_->With([&](Connection& connection) { return connection.Read(into); });
}

absl::StatusOr<v1::JobState> Job::ReadState() {
  return impl_->With(
      [&](Connection& connection) { return connection.ReadState(impl_->options.rank); });
}

absl::Status Job::Write(const Contents& contents) {
  RETURN_IF_ERROR(ValidateContents(spec(), contents));
  return impl_->With([&](Connection& connection) { return connection.Write(contents); });
}

absl::StatusOr<v1::SnapshotInfo> Job::Snapshot(const std::string& snapshot, bool wait) {
  return impl_->With([&](Connection& connection) -> absl::StatusOr<v1::SnapshotInfo> {
    RETURN_IF_ERROR(connection.CheckNotHolding("take a snapshot"));
    return connection.admin().CreateSnapshot(name(), snapshot, wait);
  });
}

absl::StatusOr<v1::SnapshotInfo> Job::Restore(const std::string& snapshot, bool weights_only) {
  return impl_->With([&](Connection& connection) -> absl::StatusOr<v1::SnapshotInfo> {
    RETURN_IF_ERROR(connection.CheckNotHolding("restore"));
    return connection.admin().RestoreSnapshot(name(), snapshot, weights_only);
  });
}

void Job::Close() { impl_->Close(); }

const std::string& Job::name() const { return impl_->options.name; }
const v1::JobSpec& Job::spec() const { return impl_->spec; }
bool Job::created() const { return impl_->created; }
std::uint64_t Job::step() const { return impl_->view()->stamp().step(); }
bool Job::in_mid_step() const { return impl_->in_mid_step(); }
std::uint64_t Job::revision() const { return impl_->view()->revision(); }
std::vector<v1::Route> Job::routes() const { return impl_->routes; }
Traffic Job::traffic() const { return impl_->traffic(); }

std::optional<v1::StepOutcome> Job::last() const {
  const JobView view = impl_->view();
  return view->has_last() ? std::optional(view->last()) : std::nullopt;
}

}  // namespace paramd::client
