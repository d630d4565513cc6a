#include "server/coordinator/recording.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"
#include "server/coordinator/buffers.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

// A Recall's answer must hold the record and the spec.
constexpr std::uint64_t kMaxRecordBytes = kMaxMessageBytes - kMaxSpecBytes - kMiB;

}  // namespace

v1::JobRecord DraftRecord(Job& job) {
  v1::JobRecord record;
  record.set_job(job.name);
  record.set_directory_id(job.cluster.directory_id());
  *record.mutable_stamp() = job.view.stamp();
  ModelBuffers buffers;  // They are set aside during the copy.
  buffers.Swap(job.state.mutable_buffers());
  *record.mutable_state() = job.state;
  buffers.Swap(job.state.mutable_buffers());
  if (job.last_update) *record.mutable_update() = *job.last_update;

  v1::SnapshotInfo& head = *record.add_heads();
  head.set_name(job.snapshots.head());
  if (const v1::SnapshotInfo* listed = FindSnapshot(job, head.name())) head = *listed;
  record.mutable_heads()->Add(job.doubtful_heads.begin(), job.doubtful_heads.end());
  auto& current = *record.mutable_current_snapshots();
  current.Add(job.current_snapshots.begin(), job.current_snapshots.end());
  if (job.save && FindSnapshot(job, job.save->info.name()) == nullptr) {
    *record.add_heads() = job.save->info;
    if (job.save->changes == job.changes) record.add_current_snapshots(job.save->info.name());
  }
  if (job.frozen_files) {
    record.mutable_frozen_files()->mutable_files()->Add(job.frozen_files->begin(),
                                                        job.frozen_files->end());
  }
  *record.mutable_policy() = job.own_policy;
  record.set_snapshot_seconds(job.snapshot_cost.count());
  record.set_revision(job.view.revision());
  record.set_patched(job.view.patched());
  record.set_buffers_step(job.view.buffers_step());
  record.set_unsaved_write(job.view.unsaved_write());
  return record;
}

std::unique_ptr<Round> SendRecord(Job& job, v1::JobRecord draft,
                                  const ModelBuffers& changed_buffers) {
  RecordState& sent = job.record;
  // Buffers may be large and seldom change, so changes are appended until they outweigh them.
  const std::uint64_t buffer_bytes = BytesOf(job.state.buffers());
  const std::uint64_t appended =
      sent.appended_bytes.value_or(buffer_bytes) + draft.ByteSizeLong() + BytesOf(changed_buffers);
  const bool appends = appended < buffer_bytes / 2;
  ModelBuffers& buffers = *draft.mutable_state()->mutable_buffers();
  if (!appends) buffers = job.state.buffers();
  ApplyBufferChanges(buffers, changed_buffers);

  sent.is_too_large = draft.ByteSizeLong() + (buffer_bytes / 2) > kMaxRecordBytes;
  const bool is_usable = !sent.is_too_large && job.view.damage().empty();
  v1::RecordLog log;
  if (is_usable) *log.add_entries() = std::move(draft);
  sent.appended_bytes.reset();
  if (is_usable) sent.appended_bytes = appends ? appended : 0;
  // Serials start with the epoch, so that those of a deposed coordinator are lower.
  sent.serial = std::max(sent.serial + 1, job.cluster.epoch.number() << 32U);

  v1::Command command = job.NewCommand();
  command.mutable_record()->set_serial(sent.serial);
  command.mutable_record()->set_append(is_usable && appends);
  command.mutable_record()->set_entry(log.SerializeAsString());
  Orders orders;
  if (const auto standby = job.copies.standbys.find(0); standby != job.copies.standbys.end()) {
    orders.push_back(standby->second.With(command));
  }
  orders.push_back(job.copies.primaries.at(0).With(std::move(command)));
  return std::make_unique<Round>(job.cluster, job.name, std::move(orders));
}

// A copy that cannot keep the record says so in its holding and its answers, so nothing can fail.
Task AwaitRecord(std::unique_ptr<Round> round) {
  co_await Until([&] { return round->done(); });
  co_return absl::OkStatus();
}

Task RecordAnew(Job& job) {
  job.record.appended_bytes.reset();
  return AwaitRecord(SendRecord(job, DraftRecord(job)));
}

absl::StatusOr<v1::JobRecord> ReadRecord(const std::string& log) {
  v1::RecordLog parsed;
  if (!parsed.ParseFromString(log) || parsed.entries().empty()) return NotFound("no record");
  ModelBuffers buffers;
  for (const v1::JobRecord& entry : parsed.entries()) {
    ApplyBufferChanges(buffers, entry.state().buffers());
  }
  v1::JobRecord record = std::move(*parsed.mutable_entries()->rbegin());
  record.mutable_state()->mutable_buffers()->Swap(&buffers);
  return record;
}

void AdoptRecord(Job& job, v1::JobRecord record) {
  job.state = std::move(*record.mutable_state());
  job.view.Clear();
  *job.view.mutable_stamp() = record.stamp();
  job.view.set_revision(record.revision());
  job.view.set_patched(record.patched());
  job.view.set_buffers_step(record.buffers_step());
  job.view.set_unsaved_write(record.unsaved_write());
  if (record.has_update()) job.last_update = record.update();
  job.current_snapshots = {record.current_snapshots().begin(), record.current_snapshots().end()};
  if (record.has_frozen_files()) {
    const auto& files = record.frozen_files().files();
    job.frozen_files.emplace(files.begin(), files.end());
  }
  job.snapshot_cost = Seconds(record.snapshot_seconds());
  // The catalog may have a later policy, since a change of that alone is not recorded.
  v1::JobPolicy policy = record.policy();
  policy.MergeFrom(job.own_policy);
  job.AdoptPolicy(policy);
}

}  // namespace paramd::server
