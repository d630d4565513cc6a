#include "python/native/tensors.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "core/dtype.h"
#include "core/text.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr auto kDTypeCodes = std::to_array<std::pair<v1::DType, Code>>({
    {v1::F32, Code::Float},
    {v1::BF16, Code::Bfloat},
    {v1::F16, Code::Float},
    {v1::F64, Code::Float},
    {v1::I64, Code::Int},
    {v1::I32, Code::Int},
    {v1::I16, Code::Int},
    {v1::I8, Code::Int},
    {v1::U8, Code::UInt},
    {v1::BOOL, Code::Bool},
});

nb::dlpack::dtype ToDlpack(v1::DType dtype) {
  const Code code =
      std::ranges::find(kDTypeCodes, dtype, &std::pair<v1::DType, Code>::first)->second;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * SizeOf(dtype)), 1};
}

v1::DType DTypeOf(const Array& array, const std::string& name) {
  for (const auto& [dtype, code] : kDTypeCodes) {
    if (ToDlpack(dtype) == array.dtype()) return dtype;
  }
  throw Error(Quoted(name) + " has a dtype that paramd cannot store");
}

DeviceId DeviceOf(const Array& array) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return {};
  if (type == nb::device::cuda::value) return {DeviceId::Kind::kCuda, array.device_id()};
  throw Error("a tensor is neither on the CPU nor on a CUDA GPU");
}

absl::Span<const std::int64_t> ShapeOf(const Array& array) {
  return {array.shape_ptr(), array.ndim()};
}

}  // namespace

v1::DType ParseDType(const std::string& name) {
  const std::optional<v1::DType> dtype = DTypeFromName(name);
  if (!dtype) throw Error("paramd cannot store the dtype " + Quoted(name));
  return *dtype;
}

Buffer Share(const Array& array) {
  return {View(DeviceOf(array), array.data(), array.nbytes()), KeepAlive(array)};
}

client::TensorData Borrow(const v1::JobSpec& spec, TensorId tensor, v1::Part part,
                          const Array& array) {
  if (const auto kept = PartDType(spec, tensor, part); !kept.ok()) Check(kept.status());
  const v1::TensorSpec& wanted = TensorOf(spec, tensor);
  if (!IsState(part) && !std::ranges::equal(wanted.shape(), ShapeOf(array))) {
    throw Error(absl::StrCat(Quoted(wanted.name()), " has the shape ", FormatShape(wanted.shape()),
                             ", not ", FormatShape(ShapeOf(array))));
  }
  return {tensor, part, DTypeOf(array, wanted.name()), Share(array)};
}

std::vector<client::TensorData> Borrow(const v1::JobSpec& spec,
                                       const std::vector<PartArray>& parts) {
  std::vector<client::TensorData> data;
  data.reserve(parts.size());
  for (const auto& [tensor, part_name, array] : parts) {
    v1::Part part{};
    if (!v1::Part_Parse(absl::AsciiStrToUpper(part_name), &part)) {
      throw Error("a tensor has no part " + Quoted(part_name));
    }
    data.push_back(Borrow(spec, tensor, part, array));
  }
  return data;
}

std::vector<v1::ModelBuffer> CopyBuffers(const NamedArrays& arrays) {
  std::vector<v1::ModelBuffer> buffers;
  for (const auto& [name, array] : arrays) {
    if (!DeviceOf(array).is_host()) throw Error("buffer " + Quoted(name) + " is not on the CPU");
    v1::ModelBuffer& buffer = buffers.emplace_back();
    buffer.set_name(name);
    buffer.set_dtype(DTypeOf(array, name));
    buffer.mutable_shape()->Add(ShapeOf(array).begin(), ShapeOf(array).end());
    if (array.nbytes() > 0) buffer.set_data(array.data(), array.nbytes());
  }
  return buffers;
}

TorchTensor ToTorch(Buffer memory, v1::DType dtype, absl::Span<const std::int64_t> shape) {
  const nb::capsule owner(new Owner(std::move(memory.owner)),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  const DeviceId device = memory.view.device();
  const int type = device.is_host() ? nb::device::cpu::value : nb::device::cuda::value;
  return {memory.view.KernelArgument(),
          sizes.size(),
          sizes.data(),
          owner,
          nullptr,
          ToDlpack(dtype),
          type,
          device.index};
}

}  // namespace paramd::python
