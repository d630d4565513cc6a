// The input is a script of the coordinator's commands and one stream's frames, for one shard. Each
// must get a well-formed answer, and a refused frame must leave the weights as they were.
#include "core/dtype.h"
#include "core/host_device.h"
#include "inputs.pb.h"
#include "server/shard/shard.h"
#include "tests/cc/fuzz/fuzzer.h"
#include "tests/cc/fuzz/mutator.h"
#include "tests/cc/fuzz/sandbox.h"
#include "transport/responder.h"

namespace paramd::fuzz {
namespace {

using Request = ShardScript::Request;

constexpr std::uint64_t kMemoryBytes = 8 * kMiB;
constexpr std::size_t kMostSlices = 256;

// Shared by all inputs, so that its staging buffers are too.
const std::shared_ptr<Device>& SharedDevice() {
  static const std::shared_ptr<Device> device = NewHostDevice();
  return device;
}

std::string WithPayload(const v1::FrameHeader& header) {
  v1::Frame frame;
  *frame.mutable_header() = header;
  std::uint64_t bytes = 0;
  for (const v1::Range& range : header.ranges()) bytes += range.count() * SizeOf(header.dtype());
  if (bytes <= 2 * transport::kMaxPayloadBytes) frame.mutable_payload()->assign(bytes, '<');
  return frame.SerializeAsString();
}

grpc::ByteBuffer Sliced(const std::string& wire, std::size_t slice_bytes) {
  std::vector<grpc::Slice> slices;
  std::size_t at = 0;
  for (; slice_bytes > 0 && slice_bytes < wire.size() - at && slices.size() < kMostSlices;
       at += slice_bytes) {
    slices.emplace_back(&wire[at], slice_bytes);
  }
  slices.emplace_back(&wire[at], wire.size() - at);
  return {slices.data(), slices.size()};
}

class Player {
 public:
  absl::Status Play(const Request& request) {
    if (request.has_command()) return Command(request.command());
    return Exchange(Sliced(request.has_header() ? WithPayload(request.header()) : request.frame(),
                           request.slice_bytes()));
  }

 private:
  absl::Status Command(v1::Command command) {
    if (command.has_abandon_save()) {
      shard_.AbandonSave(command);
      return absl::OkStatus();
    }
    if (command.has_verify() && command.verify().files().empty()) {
      *command.mutable_verify()->mutable_files() = saved_;
    }
    if (command.has_load() && command.load().files().empty()) {
      *command.mutable_load()->mutable_files() = saved_;
    }
    const v1::ShardMessage::Answer answer =
        shard_.Start(command, {.snapshot_dir = sandbox_.root()})();
    PARAMD_CHECK(answer.command_id() == command.id() && answer.host_bytes() <= kMemoryBytes);
    if (command.has_save()) saved_ = answer.files();
    if (command.has_allocate()) job_id_ = command.stamp().job_id();
    return FromProto(answer.error());
  }

  absl::Status Exchange(const grpc::ByteBuffer& request) {
    const std::string before = Weights();
    const absl::StatusOr<transport::Frame> reply =
        transport::Decode(transport::Encode(responder_.Answer(transport::Decode(request))));
    MustSucceed(reply.status());
    const v1::FrameHeader::Result& result = reply->header.result();
    PARAMD_CHECK(reply->header.has_result() && reply->payload.size() == result.payload_bytes());
    PARAMD_CHECK(result.payload_bytes() <= transport::kMaxPayloadBytes);
    PARAMD_CHECK(!result.has_error() || Weights() == before);
    return FromProto(result.error());
  }

  // Returns the weights of the latest job.
  std::string Weights() {
    const absl::StatusOr<std::shared_ptr<transport::JobBackend>> job = shard_.Find(job_id_);
    if (!job.ok()) return "";
    const View view = (*job)->weights().memory.view;
    return {view.KernelArgument<const char>(), view.size()};
  }

  const Sandbox sandbox_;
  server::Shard shard_{0, SharedDevice(), {.host = kMemoryBytes}, /*snapshot_bytes=*/0};
  // Only gRPC is offered, since it needs no socket of its own. The trainer always counts as gone,
  // so an early request never waits.
  transport::PortRegistry ports_{SharedDevice(), {}};
  transport::Responder responder_{shard_, ports_, /*gone=*/[] { return true; }, /*hang_up=*/[] {},
                                  /*may_write=*/true};
  std::uint64_t job_id_ = 0;
  google::protobuf::RepeatedPtrField<v1::SnapshotFile> saved_;
};

constexpr const char* kCreate = R"(
    requests { command { allocate { shard_count: 1 spec {
        optimizer: ADAM group_count: 1
        tensors { name: "a" shape: [2, 3] dtype: BF16 trainable: true }
        tensors { name: "b" shape: 40 dtype: F32 trainable: true }
        tensors { name: "c" shape: 4 dtype: I8 } } } } }
    requests { header { open { transport: "grpc" } } }
    requests { command { advance { writable: true } } }
    requests { header { write {} dtype: F32 ranges { count: 6 } ranges { tensor: 1 count: 40 } } }
    requests { header { write { part: FIRST_MOMENT } dtype: F16 ranges { offset: 1 count: 2 } } }
    requests { header { write {} dtype: I8 ranges { tensor: 2 count: 4 } } slice_bytes: 3 }
    requests { command { advance {} } })";

constexpr const char* kTrain = R"(
    requests { header { scatter {} dtype: BF16 ranges { count: 6 } ranges { tensor: 1 count: 40 } }
               slice_bytes: 7 }
    requests { header { scatter { slot: 1 } dtype: F32 ranges { count: 6 } } }
    requests { command { seal { chunk_counts: [2, 1] tensors: [0, 1] } } }
    requests { command { stamp { attempt: 1 version: 1 } apply {
        groups { lr: 0.1 beta1: 0.9 beta2: 0.99 eps: 1e-8 }
        gradient_scale: 1 tensor_steps: [1, 1] } } }
    requests { header { stamp { version: 1 } gather { part: MASTER } ranges { count: 6 } } })";

constexpr const char* kPersist = R"(
    requests { command { id: 1 save { job: "job" frozen: true } } }
    requests { command { verify { job: "job" shard_count: 1 } } }
    requests { command { load { job: "job" } } }
    requests { command { abandon_save { command_id: 1 } } }
    requests { command { drop {} } })";

}  // namespace

std::vector<std::string> Seeds() {
  const std::string trained = Serialized<ShardScript>(absl::StrCat(kCreate, kTrain));
  ShardScript on_the_wire;
  PARAMD_CHECK(on_the_wire.ParseFromString(trained));
  for (Request& request : *on_the_wire.mutable_requests()) {
    if (request.has_header()) request.set_frame(WithPayload(request.header()));
  }
  return {trained, on_the_wire.SerializeAsString(),
          Serialized<ShardScript>(absl::StrCat(kCreate, kPersist))};
}

absl::Status Run(const std::string& input) {
  ShardScript script;
  if (!script.ParseFromString(input)) return InvalidArgument("the input is no ShardScript");
  Player player;
  absl::Status first_refusal;
  for (const Request& request : script.requests()) {
    const absl::Status status = player.Play(request);
    CheckRefusal(status);
    first_refusal.Update(status);
  }
  return first_refusal;
}

std::string Mutate(const std::string& input, std::uint32_t seed) {
  return MutateAs<ShardScript>(input, seed);
}

}  // namespace paramd::fuzz
