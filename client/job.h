// A trainer's handle on one job: the entry point of the C++ client library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/admin.h"
#include "client/pace.h"
#include "client/patience.h"
#include "client/standing.h"
#include "core/limits.h"
#include "core/spec.h"
#include "core/view.h"
#include "paramd/v1/admin.pb.h"
#include "paramd/v1/session.pb.h"

namespace paramd {
class Device;
class Stream;
}  // namespace paramd

namespace paramd::client {

class Attachment;

struct JobOptions {
  std::string address;  // Shard 0's HOST:PORT.
  std::string name;
  // This trainer holds slot `rank` of the `world_size` that make a step. It claims the rank when it
  // first fetches, scatters or steps, and takes it from any earlier holder. A trainer that uses
  // NextSlot needs neither field.
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  // Takes the job as it is. Without this, it is an error to join a job that has finished steps, or
  // one that another run has left with other values. With this, a reader never creates the job, and
  // may give the name of a paramd-run run as `name`.
  bool resume = false;
  std::string transport = "auto";  // Or "grpc", "shm", "cuda-ipc" or "nccl".
  // The limit for cached copies of weights. Mapped weights do not count. What the weights leave
  // free holds sums of gradients. The default is DefaultCacheBytes.
  std::optional<std::size_t> cache_bytes;
  // Where fetched weights are put, and where gradients may be. The default is the host.
  std::shared_ptr<Device> device;
  // If set, it allocates fetched weights instead of the device, on the thread that calls Fetch.
  // They are used only on that call's stream, so a stream-ordered allocator such as torch's will
  // do.
  std::function<absl::StatusOr<Buffer>(std::size_t bytes)> allocate;
  Patience patience;
  v1::JobPolicy policy;
  // A directory with any of ca.crt, tls.crt and tls.key, and token; see docs/security.md. The
  // default is $PARAMD_CREDENTIALS, and an empty name means none.
  std::optional<std::string> credentials;
  // How much moves at once. The default is Pace::For.
  std::optional<Pace> pace;
};

// All the elements of one part of a tensor, row-major. A state is any number of U8, but not none.
struct TensorData {
  TensorId tensor = 0;
  v1::Part part = v1::WEIGHT;
  v1::DType dtype = v1::F32;
  Buffer memory;
};

// What a job is created with, or a write replaces, in host memory. Whatever is not listed stays as
// it is.
struct Contents {
  // F32, BF16 and F16 convert to one another. A WEIGHT or a MASTER sets both.
  std::vector<TensorData> tensors;
  std::vector<v1::ModelBuffer> buffers;
  std::vector<std::uint64_t> tensor_steps;  // Empty, or one for each tensor.
  // These are the values of the job's blank tensors, which Grow has added without any. Only the
  // first such write has any effect.
  bool fills_blanks = false;
};

// What a job is created with, if its tensors are not all at hand at once.
struct Origin {
  // Sends tensors to the shards. Their memory is free again when it returns.
  using Upload = std::function<absl::Status(const std::vector<TensorData>& tensors)>;

  // Uploads some tensors, and returns the rest. It is called to create the job, or to compare
  // with one that may be left over, and again from the start if the cluster restarts meanwhile.
  std::function<absl::StatusOr<Contents>(const Upload& upload)> read;
  // How many steps count as finished. Joining the job at that step needs no `resume`.
  std::uint64_t first_step = 0;
  // The size of the buffers that `read` gives, so that their memory is reserved with the job's.
  std::uint64_t buffer_bytes = 0;
  // A tokenizer's files by relative path, for exports. A job that exists keeps its own.
  std::map<std::string, std::string> files;
};

// What a trainer says as it finishes its slot. All slots must agree on the settings.
struct SlotReport {
  std::vector<v1::Group> groups;
  double max_grad_norm = 0;  // 0 means no clipping.
  double loss_scale = 1;     // The gradients are this many times too large.
  // The step uses (sum of all gradients) / (sum of all slots' items).
  std::uint64_t items = 1;
  std::string trainer_state;
  std::vector<v1::ModelBuffer> changed_buffers;  // Only slot 0's are used.
  // Describes how an elastic slot chose its data, keyed by the sampler's name. Slots that give the
  // same key must give the same value.
  std::map<std::string, std::string> data_orders;
  // What the loop has done to the gradients since the last Reopen, in ascending order.
  std::vector<v1::GradientEdit> edits;
  v1::SlotFigures figures;  // For display. The library adds the time and the advice.
};

// Where the trainer's latest step or slot went, and what to change if its steps mostly wait.
struct Timing {
  v1::StepTime latest;
  std::string advice;
};

// What a rank asks when it waits for the others' gradients.
struct SumsQuery {
  v1::NormQuery norms;
  // Other ranks may never ask, and may even be waiting for this one elsewhere. Their clients then
  // answer for them, once they have as many gradients and have been idle for a while.
  bool may_be_alone = true;
  // All ranks are about to compute updates. The sums' NEW_MASTER then includes every rank's
  // patches.
  bool updates = false;
  std::vector<TensorId> offers;  // See Meet.offers.
};

// One of the slots of an elastic step.
struct SlotTicket {
  std::uint64_t step = 0;  // Counted from 0.
  std::uint32_t index = 0;
};

// How often the trainer has had to rejoin its job, and why it last did.
struct Outages {
  std::uint64_t count = 0;
  std::string last_reason;
};

struct Traffic {
  std::uint64_t gathered_bytes = 0;  // Copied from shards; reads on a mapping are free.
  std::uint64_t gather_calls = 0;    // A call brings a batch of tensors.
  std::uint64_t scattered_bytes = 0;
  std::uint64_t cache_hits = 0;  // Includes prefetched weights.
  std::uint64_t cache_misses = 0;
  std::uint64_t mapped_reads = 0;
};

// Step, Discard, Abandon, Write, Grow and the calls on slots, sums and drafts must not overlap one
// another, Fetch or Scatter. Other calls may come from any threads at once. A `stream` is the one
// whose work produces or consumes the memory, and null means that the memory is ready. In a forked
// child every call fails.
//
// A call that finds the cluster restarting waits for it, and goes on. If the job was rolled back to
// a snapshot, then one Step, WhileHeld, Read, Write or Snapshot fails with ABORTED to say so.
class Job {
 public:
  // Joins the job, or creates it from `initial`, which then needs every tensor's weight. If others
  // attach at the same time, one creates it and the rest wait for its first snapshot. A spec
  // without an optimizer may read, but not train, any job with the same tensors.
  static absl::StatusOr<std::unique_ptr<Job>> Attach(JobOptions options, const v1::JobSpec& spec,
                                                     const Contents& initial);
  static absl::StatusOr<std::unique_ptr<Job>> AttachFrom(JobOptions options,
                                                         const v1::JobSpec& spec,
                                                         const Origin& origin);

  // Joins an existing job as a reader, whatever its tensors and however many steps it has.
  static absl::StatusOr<std::unique_ptr<Job>> Open(JobOptions options);

  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  // Returns the current weight, read-only. It may be the shards' own memory, so it is valid only
  // until this trainer's next Step, or until revision() changes. Keep it until `stream` has
  // finished with it, unless the allocator is stream-ordered. After BeginStep, and in an elastic
  // slot, this waits for no work on a GPU, and `stream` must live until the slot is finished.
  absl::StatusOr<Buffer> Fetch(TensorId tensor, Stream* stream = nullptr);

  // Says that a fixed rank's forward pass begins. If the weights change before Step, that call
  // fails with ABORTED. A resize or a graceful stop lets a step that has begun finish, and this
  // call waits for one that is already under way. It sends nothing, and may be repeated.
  absl::Status BeginStep();

  // Adds to this slot's gradient, in the background: leave the memory unchanged until its owner
  // is dropped. Blocks only while too many bytes are on their way.
  absl::Status Scatter(TensorId tensor, v1::DType dtype, Buffer gradient, Stream* stream = nullptr);

  // Drops the gradients scattered since the last Step. The shards hold only sums, so every rank
  // must do the same, or its Step fails.
  absl::Status Discard();

  // Drops this rank's gradients without the other ranks' agreement, as an ABORTED Step does. If the
  // shards already have some of them, the attempt is void for all ranks.
  absl::Status Abandon();

  // The calls from here to Step are for fixed ranks, but an elastic slot may also Patch. After
  // ABORTED, compute step() again.

  // Sets this slot's item count for the calls below. It is 1 at first.
  void CountItems(std::uint64_t items);

  // Waits until all ranks have sent their gradients. The sums then stay as they are until Reopen.
  absl::StatusOr<v1::CoordinatorMessage::Met> CloseSums(const SumsQuery& query);
  // Copies parts as the open attempt has them, in the dtypes that PartDType gives.
  absl::Status ReadAttempt(const std::vector<TensorData>& into);
  // Applies the edits to the sums, which then take gradients again. All ranks must do the same.
  // Scatter calls this if the sums are closed.
  absl::Status Reopen(const std::vector<v1::GradientEdit>& edits);

  // Gives a weight new values, as a WEIGHT or a MASTER in host memory, when the attempt commits.
  // Only the elements that differ from the job's count, so the others keep their exact masters.
  // Call it at most once for a tensor in an attempt.
  absl::Status Patch(const TensorData& weight);
  // Sends a NEW_MASTER or a NEW_STATE, which no other rank may send too.
  absl::Status SendUpdate(const TensorData& draft);
  // Commits the patches without a step, once the other ranks have sent theirs or are idle.
  // With `lends`, it must be called again without; see Meet.lends in session.proto.
  absl::Status CommitPatches(bool lends);

  // Makes the job train all that `wanted` does; see Grown in core/spec.h. All ranks must do the
  // same, before they scatter. A forward pass under way stays valid. New tensors are blank.
  absl::Status Grow(const v1::JobSpec& wanted);

  // Finishes this slot and waits for the step. ABORTED means that nothing was applied and that the
  // gradients are gone: compute step() again. After an interrupt or a timeout the slot stays
  // finished, and another call goes on waiting.
  absl::StatusOr<v1::StepOutcome> Step(const SlotReport& report);

  // Elastic training: waits for one of the `per_step` slots of a step, or returns nothing once the
  // job has finished `until_step` steps. Void attempts and rollbacks only make slots come again.
  // ABORTED means that a rollback has undone a write. `seed` stands for whatever the slots' random
  // numbers derive from. It and `per_step` must be the same for all trainers.
  absl::StatusOr<std::optional<SlotTicket>> NextSlot(std::uint32_t per_step,
                                                     std::uint64_t until_step,
                                                     const std::string& seed = "");
  // Finishes the leased slot, without waiting for the step. Only slot 0's state and buffers are
  // used.
  absl::Status FinishSlot(const SlotReport& report);
  // Call this after the last NextSlot, whatever it returned. An unfinished slot goes to another
  // trainer.
  void LeaveSlots();

  // Adds to the state that step `step` committed, without voiding anything. It replaces the given
  // buffers, and sets JobState.after_step unless another trainer has. Returns false if the job is
  // at another step. It does not wait for a cluster that is restarting.
  absl::StatusOr<bool> Amend(std::uint64_t step, const std::string& after_step,
                             const std::vector<v1::ModelBuffer>& changed_buffers);

  // Runs `body` while no step, write or restore can change the job. Calls may nest. Once `body` has
  // called Fetch, it must call it again within each slot timeout, or it loses the hold.
  absl::Status WhileHeld(const std::function<absl::Status()>& body);

  // Copies parts of tensors, all of one version, each in the dtype that PartDType gives.
  absl::Status Read(const std::vector<TensorData>& into);

  // Returns the committed state. It includes only this rank's trainer state, or else rank 0's.
  absl::StatusOr<v1::JobState> ReadState();

  // Replaces values between two steps; bad contents change nothing. Every trainer sees them once
  // this returns, and gradients already scattered are void. Repeating the latest write of the
  // weights, or of the optimizer's state, does nothing, so all ranks may make the same call.
  absl::Status Write(const Contents& contents);

  // These are Admin's calls on snapshots, for this job.
  absl::StatusOr<v1::SnapshotInfo> Snapshot(const std::string& snapshot, bool wait = true,
                                            bool weights_only = false);
  absl::StatusOr<v1::SnapshotInfo> Restore(const std::string& snapshot, bool weights_only = false);
  absl::StatusOr<v1::SnapshotList> ListSnapshots();
  absl::Status DeleteSnapshot(const std::string& snapshot);
  absl::StatusOr<v1::SnapshotInfo> Fork(const std::string& fork, const std::string& snapshot = "");

  // If the trainer has lost its connection, waits until it is attached again.
  absl::Status Rejoin();
  // Returns ABORTED if there was a rollback that no call has reported yet. This counts as reporting
  // it.
  absl::Status TakeRollback();

  // Says that the trainer's own state, such as its schedule and its place in the data, belongs to
  // the step that `state` was read at. From then on, standing() shows when the job leaves that step
  // without this trainer, and a step that begins before the next such call is ABORTED.
  void MarkCaughtUp(const v1::JobState& state);

  // Detaches, and deletes nothing. Later calls fail.
  void Close();

  const std::string& name() const;
  const JobOptions& options() const;
  std::size_t cache_bytes() const;
  const v1::JobSpec& spec() const;  // The result lives as long as the job, even if that grows.
  bool created() const;             // Whether this trainer created the job.
  std::uint64_t step() const;       // The number of finished steps, including skipped ones.
  std::optional<v1::StepOutcome> last() const;
  // Whether the slot has gradients and no outcome yet. After a failed Step, this says whether
  // calling it again can finish the slot.
  bool in_mid_step() const;
  Standing standing() const;
  // Changes with every write, restore and outage, and if a rank finds that it has missed steps.
  std::uint64_t revision() const;
  // Changes whenever a frozen tensor may have, even by this trainer's own step.
  std::uint64_t frozen_revision() const;
  // The last step that changed the buffers, unless revision() has changed since.
  std::uint64_t buffers_step() const;
  Outages outages() const;
  std::vector<v1::Route> routes() const;
  Traffic traffic() const;
  std::optional<Timing> timing() const;  // Empty until a step or a slot has ended.

 private:
  explicit Job(std::unique_ptr<Attachment> attachment);

  absl::Status CheckTrains() const;
  absl::Status CheckReadable(const std::vector<TensorData>& into) const;

  std::unique_ptr<Attachment> attachment_;
};

}  // namespace paramd::client
