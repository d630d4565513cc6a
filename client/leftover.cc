#include "client/leftover.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/contents.h"
#include "client/export_cast.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

absl::Status HoldsOther(const std::string& job, const std::string& what) {
  return AlreadyExists("job ", Quoted(job), " exists, and has other ", what,
                       " than this trainer; delete the job or choose another name, or pass "
                       "resume=True to take the job's");
}

// Whether the shards hold what they would after an upload of `own`.
absl::StatusOr<bool> HoldsValues(Connection& connection, const TensorData& own) {
  const v1::JobSpec& spec = connection.spec();
  const v1::Part part = own.part == v1::WEIGHT ? v1::MASTER : own.part;
  ASSIGN_OR_RETURN(const v1::DType dtype, PartDType(spec, own.tensor, part));
  const std::size_t count = own.memory.view.size() / SizeOf(own.dtype);
  if (count == 0) return true;
  if (part == v1::STATE) {
    ASSIGN_OR_RETURN(const v1::JobState state, connection.ReadState(0));
    if (StateBytesOf(state.state_bytes(), own.tensor) != count) return false;
  }
  const auto held = std::make_shared<std::vector<std::byte>>(count * SizeOf(dtype));
  RETURN_IF_ERROR(
      connection.Read({{own.tensor, part, dtype, {View::OfHost(std::span(*held)), held}}}));
  const std::byte* values = own.memory.view.HostBytes().data();
  std::vector<std::byte> converted;
  if (own.dtype != dtype) {
    converted.resize(held->size());
    Convert(values, own.dtype, converted.data(), dtype, count);
    values = converted.data();
  }
  return std::memcmp(values, held->data(), held->size()) == 0;
}

}  // namespace

absl::Status CheckHoldsOrigin(Connection& connection, const std::string& job,
                              const Origin& origin) {
  Inventory compared(connection.spec());
  const Origin::Upload compare = [&](const std::vector<TensorData>& tensors) -> absl::Status {
    RETURN_IF_ERROR(compared.Add(tensors));
    for (const TensorData& own : tensors) {
      ASSIGN_OR_RETURN(const bool is_held, HoldsValues(connection, own));
      if (is_held) continue;
      return HoldsOther(job,
                        "values for " + Quoted(TensorOf(connection.spec(), own.tensor).name()));
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const Contents rest, origin.read(compare));
  RETURN_IF_ERROR(compare(rest.tensors));

  ASSIGN_OR_RETURN(const v1::JobState state, connection.ReadState(0));
  if (!rest.tensor_steps.empty() && !std::ranges::equal(rest.tensor_steps, state.tensor_steps())) {
    return HoldsOther(job, "optimizer state");
  }
  absl::flat_hash_map<absl::string_view, absl::string_view> held;
  for (const v1::ModelBuffer& buffer : state.buffers()) held[buffer.name()] = buffer.data();
  for (const v1::ModelBuffer& own : rest.buffers) {
    if (held[own.name()] != own.data()) return HoldsOther(job, "values for " + Quoted(own.name()));
  }
  return absl::OkStatus();
}

}  // namespace paramd::client
