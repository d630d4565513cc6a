#include "client/contents.h"

#include "absl/strings/str_join.h"
#include "core/checksum.h"
#include "core/dtype.h"
#include "core/job_files.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

std::string Hash(const void* data, std::size_t size) {
  Checksum checksum;
  checksum.Add({static_cast<const std::byte*>(data), size});
  return checksum.Hex();
}

bool IsValue(v1::Part part) { return part == v1::WEIGHT || part == v1::MASTER; }

}  // namespace

absl::Status ValidateData(const v1::JobSpec& spec, const TensorData& data, DeviceId device) {
  RETURN_IF_ERROR(PartDType(spec, data.tensor, data.part).status());
  const v1::TensorSpec& tensor = TensorOf(spec, data.tensor);
  const std::uint64_t bytes = ElementCount(tensor) * SizeOf(data.dtype);
  if (!IsState(data.part)) RETURN_IF_ERROR(CheckConvertible(tensor, data.dtype));
  if (IsState(data.part) && (data.dtype != v1::U8 || data.memory.view.size() == 0)) {
    return InvalidArgument("the state of ", Quoted(tensor.name()), " must be some bytes");
  }
  if (!IsState(data.part) && data.memory.view.size() != bytes) {
    return InvalidArgument(Quoted(tensor.name()), " is ", FormatShape(tensor.shape()), ", or ",
                           bytes, " bytes of ", DTypeName(data.dtype),
                           ", but the memory given has ", data.memory.view.size());
  }
  if (const View& view = data.memory.view; !view.on_host() && view.device() != device) {
    return InvalidArgument("the memory for ", Quoted(tensor.name()), " is on ",
                           view.device().ToString(), ", not on ", device.ToString());
  }
  return absl::OkStatus();
}

absl::Status ValidateContents(const v1::JobSpec& spec, const Contents& contents) {
  RETURN_IF_ERROR(Inventory(spec).Add(contents.tensors));
  if (!contents.tensor_steps.empty() &&
      std::cmp_not_equal(contents.tensor_steps.size(), ModelTensorCount(spec))) {
    return InvalidArgument("there are ", contents.tensor_steps.size(), " step counts for ",
                           ModelTensorCount(spec), " tensors");
  }
  return ValidateBuffers({contents.buffers.begin(), contents.buffers.end()});
}

absl::Status Inventory::Add(const std::vector<TensorData>& tensors) {
  for (const TensorData& data : tensors) {
    RETURN_IF_ERROR(ValidateData(spec_, data));
    if (IsDraft(data.part)) return InvalidArgument("a draft belongs to an attempt, not to a write");
    if (data.part == v1::STATE) states_.push_back(DraftOf(data));
    if (!given_.emplace(data.tensor, IsValue(data.part) ? v1::MASTER : data.part).second) {
      return InvalidArgument(Quoted(TensorOf(spec_, data.tensor).name()), " is given twice");
    }
  }
  return absl::OkStatus();
}

absl::Status Inventory::CheckComplete() const {
  for (TensorId tensor = 0; std::cmp_less(tensor, spec_.tensors_size()); ++tensor) {
    if (!given_.contains({tensor, v1::MASTER})) {
      return InvalidArgument("the job does not exist yet, and there is no value for ",
                             Quoted(TensorOf(spec_, tensor).name()), " to create it with");
    }
  }
  return absl::OkStatus();
}

v1::Draft DraftOf(const TensorData& data) {
  v1::Draft draft;
  draft.set_tensor(data.tensor);
  if (IsState(data.part)) draft.set_state_bytes(data.memory.view.size());
  return draft;
}

std::uint64_t DataBytes(const std::vector<v1::ModelBuffer>& buffers) {
  std::uint64_t bytes = 0;
  for (const v1::ModelBuffer& buffer : buffers) bytes += buffer.data().size();
  return bytes;
}

v1::TrainerMessage::BeginWrite Fingerprint(const Contents& contents) {
  std::string model;
  std::string optimizer = absl::StrJoin(contents.tensor_steps, ",");
  for (const TensorData& data : contents.tensors) {
    const std::span<const std::byte> bytes = data.memory.view.HostBytes();
    absl::StrAppend(IsValue(data.part) ? &model : &optimizer, ";", data.tensor, ",", data.part, ",",
                    data.dtype, ",", Hash(bytes.data(), bytes.size()));
  }
  for (const v1::ModelBuffer& buffer : contents.buffers) {
    const std::string bytes = buffer.SerializeAsString();
    absl::StrAppend(&model, ";", Hash(bytes.data(), bytes.size()));
  }
  v1::TrainerMessage::BeginWrite request;
  request.set_fills_blanks(contents.fills_blanks);
  for (const v1::ModelBuffer& buffer : contents.buffers) {
    (*request.mutable_buffer_sizes())[buffer.name()] = buffer.data().size();
  }
  if (!model.empty()) request.set_model_fingerprint(Hash(model.data(), model.size()));
  if (!optimizer.empty()) {
    request.set_optimizer_fingerprint(Hash(optimizer.data(), optimizer.size()));
  }
  return request;
}

}  // namespace paramd::client
