// The input is a job's folder, on which a cluster starts. The job must either stay offline with a
// reason, or load; and what loads must survive being saved and restored again.
#include "core/checksum.h"
#include "core/file.h"
#include "core/snapshot/envelope.h"
#include "core/snapshot/manifest.h"
#include "google/protobuf/util/json_util.h"
#include "inputs.pb.h"
#include "tests/cc/fuzz/fuzzer.h"
#include "tests/cc/fuzz/mutator.h"
#include "tests/cc/fuzz/sandbox.h"
#include "tests/cc/wired/trainer.h"

namespace paramd::fuzz {
namespace {

using server::Coordinator;
using test::WiredCluster;
using test::WiredTrainer;

constexpr const char* kJob = "job";
constexpr const char* kSnapshot = "auto-0";
constexpr const char* kManifestPath = "jobs/job/snapshots/auto-0.json";
constexpr const char* kPoolPath = "jobs/job/files/";

std::string PoolName(int index) { return absl::StrCat(index, ".safetensors"); }

// Unlike EncodeManifest, this prints whatever it is given.
std::string JsonOf(v1::Manifest manifest, const StoredSnapshot& stored) {
  for (v1::SnapshotFile& file : *manifest.mutable_files()) {
    for (int i = 0; i < stored.files_size(); ++i) {
      if (file.name() != PoolName(i) || !file.checksum().empty()) continue;
      Checksum checksum;
      checksum.Add(std::as_bytes(std::span(stored.files(i))));
      file.set_checksum(checksum.Hex());
      file.set_bytes(stored.files(i).size());
    }
  }
  std::string json;
  if (!google::protobuf::util::MessageToJsonString(manifest, &json).ok()) return "";
  return json;
}

std::string ManifestText(const StoredSnapshot& stored) {
  if (stored.has_text()) return stored.text();
  return snapshot::WrapInEnvelope(stored.has_json() ? stored.json()
                                                    : JsonOf(stored.manifest(), stored));
}

template <typename Request>
Request RequestFor(const std::string& name) {
  Request request;
  request.set_job(kJob);
  request.set_name(name);
  return request;
}

// Returns what a real cluster writes after `steps` steps, renamed to kSnapshot.
StoredSnapshot Trained(int steps) {
  const Sandbox sandbox;
  const snapshot::Store store = snapshot::Store::Open(sandbox.root()).value();
  WiredCluster cluster(store, /*shards=*/2);
  WiredTrainer trainer(cluster);
  MustSucceed(trainer.Attach(kJob, test::SmallSpec()));
  for (int step = 0; step < steps; ++step) MustSucceed(trainer.Step());
  const auto request = RequestFor<v1::CreateSnapshotRequest>("seed");
  MustSucceed(cluster.Call(&Coordinator::CreateSnapshot, request).status());

  StoredSnapshot stored;
  stored.set_head(snapshot::EncodeHead(kSnapshot));
  v1::Manifest& manifest = *stored.mutable_manifest() = store.Read(kJob, "seed").value();
  manifest.mutable_info()->set_name(kSnapshot);
  manifest.mutable_state()->clear_buffers();
  for (v1::SnapshotFile& file : *manifest.mutable_files()) {
    stored.add_files(ReadFile(sandbox.root() / kPoolPath / file.name(), kMiB).value());
    file.set_name(PoolName(stored.files_size() - 1));
    file.clear_checksum();
  }
  return stored;
}

// Returns the step's status, since a strange spec may refuse the step.
absl::Status SaveStepAndRestore(WiredCluster& cluster, const v1::JobSpec& spec) {
  WiredTrainer trainer(cluster);
  MustSucceed(trainer.Attach(kJob, spec));
  const test::JobContents loaded = trainer.Read().value();
  const auto save = RequestFor<v1::CreateSnapshotRequest>("again");
  MustSucceed(cluster.Call(&Coordinator::CreateSnapshot, save).status());
  absl::Status stepped = trainer.Step();
  const auto restore = RequestFor<v1::SnapshotRequest>("again");
  MustSucceed(cluster.Call(&Coordinator::RestoreSnapshot, restore).status());
  PARAMD_CHECK(trainer.Read().value() == loaded);
  return stepped;
}

}  // namespace

std::vector<std::string> Seeds() {
  StoredSnapshot stored = Trained(/*steps=*/2);
  std::vector<std::string> seeds = {Trained(/*steps=*/0).SerializeAsString(),
                                    stored.SerializeAsString()};
  stored.set_json(JsonOf(stored.manifest(), stored));
  seeds.push_back(stored.SerializeAsString());
  stored.set_text(ManifestText(stored));
  seeds.push_back(stored.SerializeAsString());
  return seeds;
}

absl::Status Run(const std::string& input) {
  StoredSnapshot stored;
  if (!stored.ParseFromString(input)) return InvalidArgument("the input is no StoredSnapshot");
  const Sandbox sandbox;
  sandbox.Write(kManifestPath, ManifestText(stored));
  if (!stored.head().empty()) sandbox.Write("jobs/job/HEAD", stored.head());
  for (int i = 0; i < stored.files_size(); ++i) {
    sandbox.Write(kPoolPath + PoolName(i), stored.files(i));
  }

  const snapshot::Store store = snapshot::Store::Open(sandbox.root()).value();
  WiredCluster cluster(store, 1 + (stored.shards() % 3));
  cluster.Settle();
  const v1::ClusterStatus status = cluster.coordinator().GetStatus();
  PARAMD_CHECK(status.ready() && status.jobs_size() == 1);
  const v1::JobStatus& job = status.jobs(0);
  if (job.phase() == "offline" || job.phase() == "damaged") return DataLoss(job.detail());
  PARAMD_CHECK(job.phase() == "ready");
  return SaveStepAndRestore(cluster, store.Read(kJob, kSnapshot).value().spec());
}

std::string Mutate(const std::string& input, std::uint32_t seed) {
  return MutateAs<StoredSnapshot>(input, seed);
}

}  // namespace paramd::fuzz
