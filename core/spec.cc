#include "core/spec.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/dtype.h"
#include "core/job_files.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

using NameSet = absl::flat_hash_set<std::string>;

absl::Status ValidateText(const std::string& kind, const std::string& name, std::size_t longest) {
  if (name.empty()) return InvalidArgument("the ", kind, " name is empty");
  if (name.size() > longest) {
    return InvalidArgument("the ", kind, " name ", Quoted(name), " is longer than ", longest,
                           " bytes");
  }
  if (!IsUtf8(name)) return InvalidArgument("the ", kind, " name ", Quoted(name), " is not UTF-8");
  return absl::OkStatus();
}

absl::Status AddTensorName(const std::string& name, NameSet& names) {
  RETURN_IF_ERROR(ValidateText("tensor", name, kMaxTensorNameBytes));
  if (!names.insert(name).second) return InvalidArgument(Quoted(name), " names two tensors");
  return absl::OkStatus();
}

absl::Status ValidateTensor(const v1::JobSpec& spec, const v1::TensorSpec& tensor) {
  if (SizeOf(tensor.dtype()) == 0) return InvalidArgument("it has no known dtype");
  RETURN_IF_ERROR(CountElements(tensor.shape()).status());
  if (!tensor.trainable()) {
    return tensor.updated_by_trainers() ? InvalidArgument("it is frozen") : absl::OkStatus();
  }
  if (!FloatTypeOf(tensor.dtype())) {
    return InvalidArgument("only float32, bfloat16 and float16 can be trained, not ",
                           DTypeName(tensor.dtype()));
  }
  if (spec.optimizer() == v1::NO_OPTIMIZER) {
    return InvalidArgument("it is trainable, but the job has no optimizer");
  }
  if (spec.optimizer() == v1::BY_TRAINERS && !tensor.updated_by_trainers()) {
    return InvalidArgument("neither the shards nor the trainers would update it");
  }
  if (tensor.group() >= spec.group_count()) {
    return InvalidArgument("it is in group ", tensor.group(), " of ", spec.group_count());
  }
  return absl::OkStatus();
}

absl::Status ValidateExportFile(const std::string& name) {
  RETURN_IF_ERROR(ValidateName("export file", name));
  if (name.starts_with('.') || name.find_first_of(std::string("/\0", 2)) != std::string::npos) {
    return InvalidArgument("the export file name ", Quoted(name), " is not a plain file name");
  }
  return absl::OkStatus();
}

absl::Status ValidateGroup(v1::Optimizer optimizer, const v1::Group& group) {
  for (const auto& [name, value] :
       {std::pair{"lr", group.lr()}, std::pair{"weight_decay", group.weight_decay()},
        std::pair{"eps", group.eps()}, std::pair{"momentum", group.momentum()},
        std::pair{"lr_decay", group.lr_decay()}}) {
    if (!std::isfinite(value) || value < 0) {
      return InvalidArgument(name, " is ", value, ", but must be finite and not negative");
    }
  }
  for (const double beta : {group.beta1(), group.beta2()}) {
    if (std::isnan(beta) || beta < 0 || beta >= 1) {
      return InvalidArgument("a beta is ", beta, ", but must be in [0, 1)");
    }
  }
  if (optimizer != v1::SGD_MOMENTUM && group.momentum() != 0) {
    return InvalidArgument("momentum is ", group.momentum(),
                           ", but the job was created without momentum and keeps no buffer for it");
  }
  return absl::OkStatus();
}

std::string Role(const v1::TensorSpec& tensor) {
  if (!tensor.trainable()) return "frozen";
  return absl::StrCat("trained in group ", tensor.group(),
                      tensor.updated_by_trainers() ? " by the trainers" : "");
}

// Tensors that were appended to a job have other places in a model that has them from the start.
std::vector<const v1::TensorSpec*> InOrderOf(const v1::JobSpec& job, const v1::JobSpec& other) {
  std::vector<const v1::TensorSpec*> tensors;
  for (const v1::TensorSpec& tensor : other.tensors()) {
    if (!IsFileTensor(tensor)) tensors.push_back(&tensor);
  }
  if (!job.has_grown()) return tensors;
  absl::flat_hash_map<absl::string_view, std::size_t> places;
  for (const v1::TensorSpec& tensor : job.tensors()) places.emplace(tensor.name(), places.size());
  std::ranges::stable_sort(tensors, {}, [&](const v1::TensorSpec* tensor) {
    const auto found = places.find(tensor->name());
    return found == places.end() ? places.size() : found->second;
  });
  return tensors;
}

}  // namespace

absl::Status ValidateName(const std::string& kind, const std::string& name) {
  return ValidateText(kind, name, kMaxNameBytes);
}

absl::StatusOr<std::uint64_t> CountElements(absl::Span<const std::int64_t> shape) {
  if (shape.size() > kMaxDimensions) {
    return InvalidArgument("it has more than ", kMaxDimensions, " dimensions");
  }
  std::uint64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > kMaxJobElements) {
      return InvalidArgument("the shape ", FormatShape(shape), " is negative or too large");
    }
  }
  return count;
}

absl::Status ValidateRank(std::uint32_t rank, std::uint32_t world_size) {
  if (world_size == 0 || world_size > kMaxSlots) {
    return InvalidArgument("world_size is ", world_size, ", but must be 1 to ", kMaxSlots);
  }
  if (rank >= world_size) {
    return InvalidArgument("rank is ", rank, ", but must be below world_size, ", world_size);
  }
  return absl::OkStatus();
}

absl::Status ValidateSpec(const v1::JobSpec& spec) {
  if (spec.tensors().empty() || spec.tensors_size() > kMaxTensors) {
    return InvalidArgument("a job has 1 to ", kMaxTensors, " tensors, not ", spec.tensors_size());
  }
  if (spec.ByteSizeLong() > kMaxSpecBytes) {
    return InvalidArgument("the job's description exceeds ", FormatBytes(kMaxSpecBytes));
  }
  if (!v1::Optimizer_IsValid(spec.optimizer())) {
    return InvalidArgument("optimizer number ", spec.optimizer(), " is unknown");
  }
  NameSet names;
  std::uint64_t elements = 0;
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    RETURN_IF_ERROR(AddTensorName(tensor.name(), names));
    for (const std::string& alias : tensor.aliases()) RETURN_IF_ERROR(AddTensorName(alias, names));
    if (const absl::Status status = ValidateTensor(spec, tensor); !status.ok()) {
      return Annotate(status, "tensor " + Quoted(tensor.name()));
    }
    elements += ElementCount(tensor);
  }
  if (elements > kMaxJobElements) {
    return InvalidArgument("a job has at most ", kMaxJobElements, " elements, not ", elements);
  }
  for (const auto& file : spec.export_files()) RETURN_IF_ERROR(ValidateExportFile(file.first));
  return ValidateFileTensors(spec);
}

absl::Status ValidateGroups(const v1::JobSpec& spec,
                            const google::protobuf::RepeatedPtrField<v1::Group>& groups) {
  if (static_cast<std::uint32_t>(groups.size()) != spec.group_count()) {
    return InvalidArgument("the job has ", spec.group_count(), " parameter groups, not ",
                           groups.size());
  }
  for (int i = 0; i < groups.size(); ++i) {
    RETURN_IF_ERROR(
        Annotate(ValidateGroup(spec.optimizer(), groups[i]), absl::StrCat("parameter group ", i)));
  }
  return absl::OkStatus();
}

absl::Status ValidateBuffers(const ModelBuffers& buffers) {
  NameSet names;
  std::size_t total = 0;
  for (const v1::ModelBuffer& buffer : buffers) {
    RETURN_IF_ERROR(AddTensorName(buffer.name(), names));
    const absl::StatusOr<std::uint64_t> count = CountElements(buffer.shape());
    if (!count.ok()) return Annotate(count.status(), "buffer " + Quoted(buffer.name()));
    if (SizeOf(buffer.dtype()) == 0 || *count * SizeOf(buffer.dtype()) != buffer.data().size()) {
      return InvalidArgument("buffer ", Quoted(buffer.name()), " has ", buffer.data().size(),
                             " bytes, which is not ", FormatShape(buffer.shape()), " of ",
                             DTypeName(buffer.dtype()));
    }
    total += buffer.data().size();
    if (total > kMaxBufferBytes) {
      return InvalidArgument("with ", Quoted(buffer.name()), " the persistent buffers exceed ",
                             FormatBytes(kMaxBufferBytes), "; make large ones frozen parameters");
    }
  }
  return absl::OkStatus();
}

absl::Status CompareSpecs(const v1::JobSpec& job, const v1::JobSpec& other,
                          const std::string& other_name, Match match) {
  const auto differs = [&](const std::string& what, const auto& in_job, const auto& in_other) {
    return FailedPrecondition(what, " is ", in_job, " in the job, but ", in_other, " in ",
                              other_name);
  };
  const std::vector<const v1::TensorSpec*> others = InOrderOf(job, other);
  const int count = ModelTensorCount(job);
  const int other_count = ModelTensorCount(other);
  for (int i = 0; i < std::min(count, other_count); ++i) {
    const v1::TensorSpec& a = job.tensors(i);
    const v1::TensorSpec& b = *others[i];
    if (a.name() != b.name()) {
      return differs(absl::StrCat("tensor ", i), Quoted(a.name()), Quoted(b.name()));
    }
    if (!std::ranges::equal(a.shape(), b.shape())) {
      return differs(Quoted(a.name()), FormatShape(a.shape()), FormatShape(b.shape()));
    }
    if (!std::ranges::equal(a.aliases(), b.aliases())) {
      return FailedPrecondition(Quoted(a.name()), " is tied differently in the job and in ",
                                other_name);
    }
    const bool converts =
        match == Match::kShapes && FloatTypeOf(a.dtype()) && FloatTypeOf(b.dtype());
    if (a.dtype() != b.dtype() && !converts) {
      return differs(Quoted(a.name()), DTypeName(a.dtype()), DTypeName(b.dtype()));
    }
    if (match == Match::kAll && Role(a) != Role(b) && (b.trainable() || !job.has_grown())) {
      return differs(Quoted(a.name()), Role(a), Role(b));
    }
  }
  const bool may_lack_rest = count > other_count && job.tensors(other_count).is_extra() &&
                             (job.has_grown() || match != Match::kAll);
  if (count != other_count && !may_lack_rest) {
    return differs("the number of tensors", count, other_count);
  }
  if (match == Match::kAll && job.optimizer() != other.optimizer()) {
    return differs("the optimizer", v1::Optimizer_Name(job.optimizer()),
                   v1::Optimizer_Name(other.optimizer()));
  }
  const bool has_gained_groups = job.has_grown() && job.group_count() > other.group_count();
  if (match == Match::kAll && job.group_count() != other.group_count() && !has_gained_groups) {
    return differs("the number of parameter groups", job.group_count(), other.group_count());
  }
  return absl::OkStatus();
}

std::uint64_t ElementCount(const v1::TensorSpec& tensor) {
  return CountElements(tensor.shape()).value();
}

v1::JobSpec Grown(v1::JobSpec job, const v1::JobSpec& wanted) {
  bool gains = wanted.group_count() > job.group_count();
  job.set_group_count(std::max(job.group_count(), wanted.group_count()));
  // The job keeps its own files, behind any new tensors.
  const int count = ModelTensorCount(job);
  const std::vector<v1::TensorSpec> files(job.tensors().begin() + count, job.tensors().end());
  job.mutable_tensors()->DeleteSubrange(count, job.tensors_size() - count);
  for (int i = 0; const v1::TensorSpec& tensor : wanted.tensors()) {
    if (IsFileTensor(tensor)) break;
    if (i == job.tensors_size()) {
      (*job.add_tensors() = tensor).set_is_extra(true);
      gains = true;
    }
    v1::TensorSpec& own = *job.mutable_tensors(i++);
    if (own.trainable() || !tensor.trainable()) continue;
    own.set_trainable(true);
    own.set_group(tensor.group());
    own.set_updated_by_trainers(tensor.updated_by_trainers());
    gains = true;
  }
  job.mutable_tensors()->Add(files.begin(), files.end());
  if (gains) job.set_has_grown(true);
  return job;
}

int MomentCount(const v1::JobSpec& spec, const v1::TensorSpec& tensor) {
  if (!tensor.trainable() || tensor.updated_by_trainers() || spec.optimizer() == v1::SGD) return 0;
  return spec.optimizer() == v1::ADAM ? 2 : 1;
}

absl::Status ValidateDraft(const v1::JobSpec& spec, const v1::Draft& draft) {
  if (draft.state_bytes() > kMaxStateBytes) {
    return InvalidArgument("a tensor's state has at most ", FormatBytes(kMaxStateBytes));
  }
  return PartDType(spec, draft.tensor(), draft.state_bytes() > 0 ? v1::STATE : v1::MASTER).status();
}

absl::StatusOr<v1::DType> PartDType(const v1::JobSpec& spec, TensorId id, v1::Part part) {
  if (id >= static_cast<TensorId>(spec.tensors_size())) {
    return InvalidArgument("there is no tensor ", id, ": the job has ", spec.tensors_size());
  }
  const v1::TensorSpec& tensor = TensorOf(spec, id);
  const int moments = MomentCount(spec, tensor);
  if (part == v1::WEIGHT) return tensor.dtype();
  if (part == v1::MASTER || part == v1::PATCH || part == v1::NEW_MASTER) {
    return tensor.trainable() ? v1::F32 : tensor.dtype();
  }
  if (IsState(part) && tensor.updated_by_trainers() && ElementCount(tensor) > 0) return v1::U8;
  if (part == v1::GRADIENT && tensor.trainable()) return v1::F32;
  if ((part == v1::FIRST_MOMENT && moments >= 1) || (part == v1::SECOND_MOMENT && moments >= 2)) {
    return v1::F32;
  }
  return InvalidArgument(Quoted(tensor.name()), " has no ",
                         v1::Part_IsValid(part) ? v1::Part_Name(part) : "such part");
}

absl::Status CheckConvertible(const v1::TensorSpec& tensor, v1::DType dtype) {
  if (dtype == tensor.dtype() || (FloatTypeOf(dtype) && FloatTypeOf(tensor.dtype()))) {
    return absl::OkStatus();
  }
  return InvalidArgument(Quoted(tensor.name()), " is ", DTypeName(tensor.dtype()),
                         ", and cannot take values of ", DTypeName(dtype));
}

}  // namespace paramd
