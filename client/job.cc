#include "client/job.h"

#include "client/attachment.h"
#include "client/contents.h"
#include "client/fork_guard.h"
#include "core/dtype.h"
#include "core/job_files.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {

Job::Job(std::unique_ptr<Attachment> attachment) : attachment_(std::move(attachment)) {}

Job::~Job() {
  Close();
  // NOLINTNEXTLINE(bugprone-unused-return-value): it is the parent's, so it is leaked.
  if (!CheckNotForked().ok()) attachment_.release();
}

absl::StatusOr<std::unique_ptr<Job>> Job::Attach(JobOptions options, const v1::JobSpec& spec,
                                                 const Contents& initial) {
  RETURN_IF_ERROR(ValidateSpec(spec));
  RETURN_IF_ERROR(ValidateContents(spec, initial));
  return AttachFrom(std::move(options), spec,
                    {.read = [&](const Origin::Upload& /*upload*/) { return initial; },
                     .buffer_bytes = DataBytes(initial.buffers)});
}

absl::StatusOr<std::unique_ptr<Job>> Job::AttachFrom(JobOptions options, const v1::JobSpec& spec,
                                                     const Origin& origin) {
  v1::JobSpec with_files = spec;
  AddFileTensors(origin.files, with_files);
  RETURN_IF_ERROR(ValidateSpec(with_files));
  if (!origin.read) return InvalidArgument("the origin has nothing to read");
  ASSIGN_OR_RETURN(auto attachment, Attachment::Make(std::move(options), &with_files, origin));
  return std::unique_ptr<Job>(new Job(std::move(attachment)));
}

absl::StatusOr<std::unique_ptr<Job>> Job::Open(JobOptions options) {
  options.resume = true;
  ASSIGN_OR_RETURN(auto attachment, Attachment::Make(std::move(options), nullptr, {}));
  return std::unique_ptr<Job>(new Job(std::move(attachment)));
}

absl::Status Job::CheckTrains() const {
  if (attachment_->trains()) return absl::OkStatus();
  return FailedPrecondition("job ", Quoted(name()), " was attached without an optimizer");
}

absl::StatusOr<Buffer> Job::Fetch(TensorId tensor, Stream* stream) {
  RETURN_IF_ERROR(PartDType(spec(), tensor, v1::WEIGHT).status());
  return attachment_->With([&](Connection& connection) -> absl::StatusOr<Buffer> {
    if (attachment_->trains()) RETURN_IF_ERROR(connection.slot().PrepareToFetch());
    if (connection.is_held_here()) connection.session().CountFetchWhileHolding();
    return connection.fetcher().Fetch(tensor, connection.slot().BeginRead(stream), stream);
  });
}

absl::Status Job::Scatter(TensorId tensor, v1::DType dtype, Buffer gradient, Stream* stream) {
  RETURN_IF_ERROR(CheckTrains());
  const TensorData data{tensor, v1::WEIGHT, dtype, std::move(gradient)};
  RETURN_IF_ERROR(ValidateData(spec(), data, attachment_->options().device->id()));
  if (!TensorOf(spec(), tensor).trainable()) {
    return InvalidArgument(Quoted(TensorOf(spec(), tensor).name()),
                           " is frozen, and takes no gradient");
  }
  return attachment_->With(
      [&](Connection& connection) { return connection.slot().Scatter(data, stream); });
}

absl::Status Job::Discard() {
  return attachment_->With([](Connection& connection) { return connection.slot().Discard(); });
}

absl::Status Job::Abandon() {
  return attachment_->With([](Connection& connection) { return connection.slot().Abandon(); });
}

void Job::CountItems(std::uint64_t items) {
  if (CheckNotForked().ok()) attachment_->recovery().set_items(items);
}

absl::StatusOr<v1::CoordinatorMessage::Met> Job::CloseSums(const SumsQuery& query) {
  RETURN_IF_ERROR(CheckTrains());
  return attachment_->With(
      [&](Connection& connection) -> absl::StatusOr<v1::CoordinatorMessage::Met> {
        RETURN_IF_ERROR(connection.CheckNotHolding("wait for the gradients"));
        return connection.slot().CloseSums(query);
      });
}

absl::Status Job::ReadAttempt(const std::vector<TensorData>& into) {
  RETURN_IF_ERROR(CheckTrains());
  RETURN_IF_ERROR(CheckReadable(into));
  return attachment_->With([&](Connection& connection) { return connection.ReadAttempt(into); });
}

absl::Status Job::Reopen(const std::vector<v1::GradientEdit>& edits) {
  RETURN_IF_ERROR(CheckTrains());
  return attachment_->With([&](Connection& connection) { return connection.slot().Reopen(edits); });
}

absl::Status Job::Patch(const TensorData& weight) {
  RETURN_IF_ERROR(CheckTrains());
  if ((weight.part != v1::WEIGHT && weight.part != v1::MASTER) || !weight.memory.view.on_host()) {
    return InvalidArgument("a patch is made from a weight in host memory");
  }
  RETURN_IF_ERROR(CheckReadable({weight}));
  return attachment_->With([&](Connection& connection) { return connection.slot().Patch(weight); });
}

absl::Status Job::SendUpdate(const TensorData& draft) {
  RETURN_IF_ERROR(CheckTrains());
  if (draft.part != v1::NEW_MASTER && draft.part != v1::NEW_STATE) {
    return InvalidArgument("an update is a new master or a new state");
  }
  RETURN_IF_ERROR(CheckReadable({draft}));
  return attachment_->With(
      [&](Connection& connection) { return connection.slot().SendUpdate(draft); });
}

absl::Status Job::CommitPatches(bool lends) {
  RETURN_IF_ERROR(CheckTrains());
  return attachment_->With([&](Connection& connection) {
    RETURN_IF_ERROR(connection.CheckNotHolding("commit changed weights"));
    return connection.slot().CommitPatches(lends);
  });
}

absl::Status Job::Grow(const v1::JobSpec& wanted) {
  RETURN_IF_ERROR(CheckTrains());
  RETURN_IF_ERROR(ValidateSpec(wanted));
  const Standing before = standing();
  RETURN_IF_ERROR(attachment_->With([&](Connection& connection) {
    if (CompareSpecs(connection.spec(), wanted, "", Match::kAll).ok()) return absl::OkStatus();
    RETURN_IF_ERROR(connection.CheckNotHolding("grow"));
    return connection.slot().Grow(Grown(connection.spec(), wanted));
  }));
  RETURN_IF_ERROR(CompareSpecs(spec(), wanted, "this trainer", Match::kAll));
  attachment_->recovery().OnGrown(before);
  return absl::OkStatus();
}

absl::StatusOr<v1::StepOutcome> Job::Step(const SlotReport& report) {
  RETURN_IF_ERROR(CheckTrains());
  return attachment_->With([&](Connection& connection) { return connection.Step(report); });
}

absl::StatusOr<std::optional<SlotTicket>> Job::NextSlot(std::uint32_t per_step,
                                                        std::uint64_t until_step,
                                                        const std::string& seed) {
  RETURN_IF_ERROR(CheckTrains());
  return attachment_->With(
      [&](Connection& connection) -> absl::StatusOr<std::optional<SlotTicket>> {
        RETURN_IF_ERROR(connection.CheckNotHolding("take a slot"));
        RETURN_IF_ERROR(attachment_->recovery().TakeLostWrite());
        v1::TrainerMessage::TakeSlot terms;
        terms.set_per_step(per_step);
        terms.set_until_step(until_step);
        terms.set_seed(seed);
        return connection.NextSlot(terms);
      });
}

absl::Status Job::FinishSlot(const SlotReport& report) {
  return attachment_->With(
      [&](Connection& connection) { return connection.slot().FinishLease(report); });
}

void Job::LeaveSlots() {
  if (const auto connection = attachment_->connection()) connection->slot().Leave();
}

absl::StatusOr<bool> Job::Amend(std::uint64_t step, const std::string& after_step,
                                const std::vector<v1::ModelBuffer>& changed_buffers) {
  RETURN_IF_ERROR(CheckNotForked());
  RETURN_IF_ERROR(CheckTrains());
  const std::shared_ptr<Connection> connection = attachment_->connection();
  if (!connection) return attachment_->Closed();
  v1::TrainerMessage::Amend amend;
  amend.set_after_step(after_step);
  amend.mutable_changed_buffers()->Add(changed_buffers.begin(), changed_buffers.end());
  return connection->Amend(step, std::move(amend));
}

absl::Status Job::WhileHeld(const std::function<absl::Status()>& body) {
  return attachment_->WhileHeld(body);
}

absl::Status Job::CheckReadable(const std::vector<TensorData>& into) const {
  for (const TensorData& data : into) {
    RETURN_IF_ERROR(ValidateData(spec(), data, attachment_->options().device->id()));
    const v1::DType kept = PartDType(spec(), data.tensor, data.part).value();
    if (data.dtype != kept) {
      return InvalidArgument("that part of ", Quoted(TensorOf(spec(), data.tensor).name()), " is ",
                             DTypeName(kept), ", not ", DTypeName(data.dtype));
    }
  }
  return absl::OkStatus();
}

absl::Status Job::Read(const std::vector<TensorData>& into) {
  RETURN_IF_ERROR(CheckReadable(into));
  return attachment_->With([&](Connection& connection) {
    RETURN_IF_ERROR(attachment_->recovery().TakeRollback());
    return connection.Read(into);
  });
}

absl::StatusOr<v1::JobState> Job::ReadState() {
  return attachment_->With(
      [&](Connection& connection) { return connection.ReadState(attachment_->options().rank); });
}

absl::Status Job::Write(const Contents& contents) {
  RETURN_IF_ERROR(ValidateContents(spec(), contents));
  return attachment_->With([&](Connection& connection) {
    RETURN_IF_ERROR(attachment_->recovery().TakeRollback());
    RETURN_IF_ERROR(connection.slot().AwaitReads());
    RETURN_IF_ERROR(connection.Write(contents));
    attachment_->recovery().OnOwnChange();
    return absl::OkStatus();
  });
}

absl::StatusOr<v1::SnapshotInfo> Job::Snapshot(const std::string& snapshot, bool wait,
                                               bool weights_only) {
  return attachment_->With([&](Connection& connection) -> absl::StatusOr<v1::SnapshotInfo> {
    RETURN_IF_ERROR(connection.CheckNotHolding("take a snapshot"));
    RETURN_IF_ERROR(attachment_->recovery().TakeRollback());
    RETURN_IF_ERROR(connection.ConfirmAttached());
    return connection.admin().CreateSnapshot(name(), snapshot, wait, weights_only);
  });
}

absl::StatusOr<v1::SnapshotInfo> Job::Restore(const std::string& snapshot, bool weights_only) {
  return attachment_->With([&](Connection& connection) -> absl::StatusOr<v1::SnapshotInfo> {
    RETURN_IF_ERROR(connection.CheckNotHolding("restore"));
    if (weights_only) RETURN_IF_ERROR(attachment_->recovery().TakeRollback());
    RETURN_IF_ERROR(connection.ConfirmAttached());
    RETURN_IF_ERROR(connection.slot().AwaitReads());
    ASSIGN_OR_RETURN(v1::SnapshotInfo info,
                     connection.admin().RestoreSnapshot(name(), snapshot, weights_only));
    attachment_->recovery().TakeRollback().IgnoreError();  // The restore supersedes any rollback.
    attachment_->recovery().OnOwnChange();
    return info;
  });
}

absl::StatusOr<v1::SnapshotList> Job::ListSnapshots() {
  return attachment_->With(
      [&](Connection& connection) { return connection.admin().ListSnapshots(name()); });
}

absl::Status Job::DeleteSnapshot(const std::string& snapshot) {
  return attachment_->With([&](Connection& connection) {
    RETURN_IF_ERROR(connection.ConfirmAttached());
    return connection.admin().DeleteSnapshot(name(), snapshot);
  });
}

absl::StatusOr<v1::SnapshotInfo> Job::Fork(const std::string& fork, const std::string& snapshot) {
  return attachment_->With([&](Connection& connection) -> absl::StatusOr<v1::SnapshotInfo> {
    RETURN_IF_ERROR(connection.CheckNotHolding("fork"));
    if (snapshot.empty()) RETURN_IF_ERROR(attachment_->recovery().TakeRollback());
    RETURN_IF_ERROR(connection.ConfirmAttached());
    return connection.admin().ForkJob(name(), fork, snapshot);
  });
}

absl::Status Job::BeginStep() {
  if (!attachment_->trains()) return absl::OkStatus();
  return attachment_->With([&](Connection& connection) {
    // A pending stop waits for holds, so a holder must not wait for the stop.
    if (!connection.is_held_here()) {
      // If a relay has ended, rejoining here costs no step, since no forward pass has begun.
      RETURN_IF_ERROR(connection.router().CheckRelays());
      RETURN_IF_ERROR(connection.session().BeginAttempt());
    }
    attachment_->recovery().BeginForward();
    return absl::OkStatus();
  });
}

void Job::MarkCaughtUp(const v1::JobState& state) {
  if (CheckNotForked().ok()) attachment_->recovery().OnCaughtUp(state.step(), state.commit());
}

absl::Status Job::Rejoin() {
  return attachment_->With([](Connection& /*connection*/) { return absl::OkStatus(); });
}

absl::Status Job::TakeRollback() {
  RETURN_IF_ERROR(CheckNotForked());
  return attachment_->recovery().TakeRollback();
}

void Job::Close() { attachment_->Close(); }

const std::string& Job::name() const { return attachment_->options().name; }
const JobOptions& Job::options() const { return attachment_->options(); }
const v1::JobSpec& Job::spec() const { return attachment_->spec(); }
std::size_t Job::cache_bytes() const { return CacheBytes(spec(), attachment_->options()); }
bool Job::created() const { return attachment_->created(); }
std::uint64_t Job::step() const { return attachment_->view()->stamp().step(); }
std::uint64_t Job::revision() const { return attachment_->revisions().weights; }
std::uint64_t Job::frozen_revision() const { return attachment_->revisions().frozen; }
std::uint64_t Job::buffers_step() const { return attachment_->view()->buffers_step(); }
Standing Job::standing() const { return attachment_->standing(); }
Outages Job::outages() const { return attachment_->outages(); }
std::vector<v1::Route> Job::routes() const { return attachment_->routes(); }
Traffic Job::traffic() const { return attachment_->traffic(); }

std::optional<Timing> Job::timing() const {
  const std::shared_ptr<Connection> connection = attachment_->connection();
  return connection ? connection->slot().timing() : std::nullopt;
}

bool Job::in_mid_step() const {
  return attachment_->connection() != nullptr && attachment_->recovery().in_mid_step();
}

std::optional<v1::StepOutcome> Job::last() const {
  const JobView view = attachment_->view();
  return view->has_last() ? std::optional(view->last()) : std::nullopt;
}

}  // namespace paramd::client
