#include "client/attachment.h"

#include "absl/cleanup/cleanup.h"
#include "client/fork_guard.h"
#include "client/leftover.h"
#include "client/run_name.h"
#include "core/host_device.h"
#include "core/random.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kRedialPause(50);

// Whether `status` calls for a new connection. That includes losing the rank to another trainer,
// since this one may still read.
bool IsOutage(Connection& connection, const absl::Status& status) {
  return absl::IsUnavailable(status) ||
         (absl::IsAlreadyExists(status) && status == connection.session().ended());
}

Traffic Sum(Traffic sum, const Traffic& more) {
  for (std::uint64_t Traffic::* const count :
       {&Traffic::gathered_bytes, &Traffic::gather_calls, &Traffic::scattered_bytes,
        &Traffic::cache_hits, &Traffic::cache_misses, &Traffic::mapped_reads}) {
    sum.*count += more.*count;
  }
  return sum;
}

}  // namespace

Attachment::Attachment(JobOptions options, bool trains)
    : options_(std::move(options)),
      trains_(trains),
      recovery_(std::make_shared<Recovery>(options_.name, trains, options_.rank)) {
  // This lets Close end another thread's wait for the cluster.
  options_.patience.interrupt = [this, interrupt = options_.patience.interrupt] {
    if (closed_) return Closed();
    return interrupt ? interrupt() : absl::OkStatus();
  };
  request_.set_trainer_id(RandomId());
  request_.set_resume(options_.resume);
  request_.set_rank(options_.rank);
  request_.set_world_size(options_.world_size);
  request_.set_pauses(true);
  *request_.mutable_policy() = options_.policy;
}

absl::StatusOr<std::unique_ptr<Attachment>> Attachment::Make(JobOptions options,
                                                             const v1::JobSpec* wanted,
                                                             const Origin& origin) {
  RETURN_IF_ERROR(ValidateName("job", options.name));
  RETURN_IF_ERROR(ValidateRank(options.rank, options.world_size));
  if (!options.device) options.device = NewHostDevice();
  RETURN_IF_ERROR(transport::ValidateTransport(options.transport, options.device->id()));
  const bool trains = wanted != nullptr && wanted->optimizer() != v1::NO_OPTIMIZER;
  std::unique_ptr<Attachment> self(new Attachment(std::move(options), trains));
  if (wanted != nullptr) *self->request_.mutable_spec() = *wanted;
  ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection, self->JoinOrCreate(origin));
  self->spec_ = &self->specs_.emplace_back(connection->spec());
  Recovery& recovery = *self->recovery_;
  connection->session().Inform(recovery, [&](JobView view) { recovery.OnView(std::move(view)); });
  const MutexLock lock(self->mutex_);
  self->connection_ = connection;
  self->routes_ = connection->router().routes();
  return self;
}

absl::StatusOr<std::shared_ptr<Connection>> Attachment::JoinOrCreate(const Origin& origin) {
  request_.set_first_step(origin.first_step);
  request_.set_buffer_bytes(origin.buffer_bytes);
  ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, Dial([&](Connection& fresh) {
                     created_ = fresh.creator();
                     if (fresh.may_be_leftover())
                       return CheckHoldsOrigin(fresh, options_.name, origin);
                     return created_ ? fresh.Create(origin) : absl::OkStatus();
                   }));
  request_.set_resume(true);
  request_.set_rejoin(true);
  request_.set_lasting_id(connection->lasting_id());
  if (!connection->may_be_leftover()) return connection;
  return Dial([](Connection& /*fresh*/) { return absl::OkStatus(); });
}

absl::StatusOr<std::shared_ptr<Connection>> Attachment::Dial(const Action& then) {
  Patience patience = options_.patience;
  const Clock::time_point start = Clock::now();
  Clock::time_point last_sign_of_restart = start;
  for (bool restarting = request_.rejoin();; std::this_thread::sleep_for(kRedialPause)) {
    RETURN_IF_ERROR(patience.interrupt());
    if (restarting) patience.connect_timeout = patience.reconnect_timeout;
    ASSIGN_OR_RETURN(Admin admin, Admin::Connect(options_.address, patience, options_.credentials));
    if (!request_.rejoin() && !trains_) {
      // An error is ignored, since the attach below waits out a restart or explains the failure
      // better.
      if (const absl::StatusOr<v1::ClusterStatus> cluster = admin.GetStatus(); cluster.ok()) {
        ASSIGN_OR_RETURN(options_.name, JobToRead(*cluster, options_));
      }
    }
    auto connection = std::make_shared<Connection>(std::move(admin), recovery_, options_);
    absl::Status status = connection->Attach(options_, request_);
    if (status.ok()) status = then(*connection);
    if (status.ok()) return connection;
    status = connection->session().Explain(status);
    if (!absl::IsUnavailable(status)) return status;
    // An ended session is a sign of a restart. Otherwise the cluster is whole, and only this
    // trainer cannot reach some shard.
    if (!connection->session().ended().ok()) {
      restarting = true;
      last_sign_of_restart = Clock::now();
    }
    if (!restarting || Clock::now() - last_sign_of_restart > patience.reconnect_timeout ||
        Clock::now() - start > patience.timeout) {
      return status;
    }
  }
}

absl::Status Attachment::Persist(const Action& action) {
  RETURN_IF_ERROR(CheckNotForked());
  for (int outages = 0;; ++outages) {
    // This reference keeps the connection alive if another thread closes or replaces it.
    std::shared_ptr<Connection> connection;
    bool held = false;
    {
      const MutexLock lock(mutex_);
      const auto hold = holds_.find(std::this_thread::get_id());
      held = hold != holds_.end();
      connection = held ? hold->second : connection_;
    }
    if (!connection) return Closed();
    absl::Status status = connection->session().ended();
    if (status.ok()) status = connection->session().Explain(action(*connection));
    if (!IsOutage(*connection, status) || outages == kMaxVoidsInARow) return status;
    if (held) return Aborted(status.message(), " while the job was being read");
    RETURN_IF_ERROR(Rejoin(connection, status));
  }
}

absl::Status Attachment::Rejoin(const std::shared_ptr<Connection>& broken,
                                const absl::Status& cause) {
  const Waiter& waiter = broken->session().waiter();
  ASSIGN_OR_RETURN(const Waiter::Turn turn, waiter.Lock(rejoining_));
  if (connection() != broken) return absl::OkStatus();
  broken->session().Break(cause);
  waiter.Notice(absl::StrCat(cause.message(), "; rejoining job ", Quoted(options_.name)));
  const absl::StatusOr<std::shared_ptr<Connection>> dialled = Dial([&](Connection& fresh) {
    return CompareSpecs(fresh.spec(), spec(), "this trainer", Match::kAll);
  });
  if (!dialled.ok()) {
    return Annotate(dialled.status(), absl::StrCat(cause.message(), ", and rejoining failed"));
  }
  Connection& fresh = **dialled;
  broken->slot().Retire();
  if (!CompareSpecs(spec(), fresh.spec(), "", Match::kAll).ok()) {
    spec_ = &specs_.emplace_back(fresh.spec());
  }
  absl::Status rollback;
  {
    const MutexLock lock(mutex_);
    if (!connection_) return Closed();
    fresh.session().Inform(
        *recovery_, [&](JobView view) { rollback = recovery_->OnRejoin(std::move(view), cause); });
    outages_ = {outages_.count + 1, std::string((rollback.ok() ? cause : rollback).message())};
    past_traffic_ = Sum(past_traffic_, broken->traffic());
    routes_ = fresh.router().routes();
    connection_ = *dialled;
  }
  if (!rollback.ok()) waiter.Notice(std::string(rollback.message()));
  return absl::OkStatus();
}

absl::Status Attachment::WhileHeld(const std::function<absl::Status()>& body) {
  const std::thread::id thread = std::this_thread::get_id();
  std::optional<absl::Status> result;
  RETURN_IF_ERROR(Persist([&](Connection& connection) {
    RETURN_IF_ERROR(recovery_->TakeRollback());
    absl::Status status = connection.WhileHeld([&] {
      bool is_outermost = false;
      {
        const MutexLock lock(mutex_);
        is_outermost = holds_.emplace(thread, connection.shared_from_this()).second;
      }
      result = body();
      const MutexLock lock(mutex_);
      if (is_outermost) holds_.erase(thread);
      return *result;
    });
    if (!result) return status;
    if (result->ok() && !status.ok()) {
      result = Aborted(status.message(), " while the job was being read");
    }
    return absl::OkStatus();
  }));
  return result.value_or(absl::OkStatus());
}

void Attachment::Close() {
  if (!CheckNotForked().ok()) return;
  std::shared_ptr<Connection> connection;
  {
    const MutexLock lock(mutex_);
    connection = std::exchange(connection_, nullptr);
    if (!connection) return;
    past_traffic_ = Sum(past_traffic_, connection->traffic());
  }
  closed_ = true;
  connection->session().Detach(recovery_->in_mid_step(), Closed());
}

absl::Status Attachment::Closed() const {
  return FailedPrecondition("job ", Quoted(options_.name), " was closed; attach again to use it");
}

std::shared_ptr<Connection> Attachment::connection() const {
  if (!CheckNotForked().ok()) return nullptr;
  const MutexLock lock(mutex_);
  return connection_;
}

JobView Attachment::view() const {
  return CheckNotForked().ok() ? recovery_->view() : std::make_shared<v1::JobView>();
}

Standing Attachment::standing() const {
  return CheckNotForked().ok() ? recovery_->standing() : Standing();
}

Revisions Attachment::revisions() const {
  if (!CheckNotForked().ok()) return {};
  const MutexLock lock(mutex_);
  const Revisions known = recovery_->revisions();
  const bool is_broken = connection_ && !connection_->session().ended().ok();
  return is_broken ? Revisions{known.weights + 1, known.frozen + 1} : known;
}

Traffic Attachment::traffic() const {
  if (!CheckNotForked().ok()) return {};
  const MutexLock lock(mutex_);
  return connection_ ? Sum(past_traffic_, connection_->traffic()) : past_traffic_;
}

std::vector<v1::Route> Attachment::routes() const {
  if (!CheckNotForked().ok()) return {};
  const MutexLock lock(mutex_);
  return routes_;
}

Outages Attachment::outages() const {
  if (!CheckNotForked().ok()) return {};
  const MutexLock lock(mutex_);
  return outages_;
}

}  // namespace paramd::client
