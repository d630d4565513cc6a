// The input is a safetensors file. One that is accepted must be tiled exactly by its tensors, and
// must read the same once it has been written again.
#include <set>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/safetensors.h"
#include "core/status.h"
#include "tests/cc/fuzz/fuzzer.h"
#include "tests/cc/fuzz/sandbox.h"

namespace paramd::fuzz {
namespace {

using safetensors::Header;
using safetensors::Tensor;

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr const char* kFile = "jobs/job/files/input.safetensors";
constexpr const char* kCopy = "jobs/job/files/copy.safetensors";

std::uint64_t HeaderLength(const std::string& file) {
  std::uint64_t length = 0;
  file.copy(reinterpret_cast<char*>(&length), kLengthBytes);
  return length;
}

std::string FileOf(const std::string& json, const std::string& data) {
  const std::uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + json + data;
}

std::uint64_t BytesOf(const Tensor& tensor) {
  std::uint64_t bytes = SizeOf(tensor.dtype);
  for (const std::int64_t size : tensor.shape) {
    PARAMD_CHECK(size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes));
  }
  return bytes;
}

std::vector<Tensor> TensorsOf(const Header& header) {
  std::vector<Tensor> tensors;
  tensors.reserve(header.tensors.size());
  for (const safetensors::StoredTensor& stored : header.tensors) {
    tensors.push_back(stored.tensor);
    tensors.back().is_float8 = false;  // They are written back as plain bytes.
  }
  return tensors;
}

absl::StatusOr<Header> Read(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(File file, File::Open(path));
  return safetensors::ReadHeader(file);
}

absl::Status WriteZeros(const std::filesystem::path& path, const std::vector<Tensor>& tensors,
                        const safetensors::Metadata& metadata) {
  ASSIGN_OR_RETURN(const auto writer, safetensors::Create(path, tensors, metadata));
  for (const Tensor& tensor : tensors) {
    RETURN_IF_ERROR(writer->Append(std::vector<std::byte>(BytesOf(tensor))));
  }
  return writer->Finish().status();
}

void CheckTiling(const Header& header, const std::string& file) {
  std::set<std::string> names;
  std::uint64_t end = kLengthBytes + HeaderLength(file);
  for (const auto& [tensor, offset, bytes] : header.tensors) {
    PARAMD_CHECK(names.insert(tensor.name).second && SizeOf(tensor.dtype) > 0);
    PARAMD_CHECK(offset == end && bytes == BytesOf(tensor) && bytes <= file.size() - end);
    end += bytes;
  }
  PARAMD_CHECK(end == file.size());
}

}  // namespace

std::vector<std::string> Seeds() {
  const Sandbox sandbox;
  sandbox.Write(kFile, "");
  MustSucceed(WriteZeros(
      sandbox.root() / kCopy,
      {{"scalar", v1::I64, {}}, {"a.\"é\"\n", v1::BF16, {2, 3}}, {"empty", v1::F32, {4, 0}}},
      {{"format", "pt"}}));
  return {ReadFile(sandbox.root() / kCopy, kMiB).value(), FileOf("{}", ""),
          FileOf(R"({"b": {"data_offsets": [1, 3], "shape": [2], "dtype": "BOOL"},
                     "\ud83d\ude00": {"dtype": "U8", "shape": [1, 1], "data_offsets": [0, 1]},
                     "__metadata__": null})",
                 "abc")};
}

absl::Status Run(const std::string& input) {
  const Sandbox sandbox;
  sandbox.Write(kFile, input);
  const absl::StatusOr<Header> header = Read(sandbox.root() / kFile);
  if (!header.ok()) {
    PARAMD_CHECK(absl::IsDataLoss(header.status()));
    PARAMD_CHECK(header.status().message().find(kFile) != absl::string_view::npos);
    return header.status();
  }
  CheckTiling(*header, input);
  MustSucceed(WriteZeros(sandbox.root() / kCopy, TensorsOf(*header), header->metadata));
  const absl::StatusOr<Header> copy = Read(sandbox.root() / kCopy);
  MustSucceed(copy.status());
  PARAMD_CHECK(TensorsOf(*copy) == TensorsOf(*header) && copy->metadata == header->metadata);
  return absl::OkStatus();
}

// Usually mutates only the JSON, and keeps the length prefix correct.
std::string Mutate(const std::string& input, std::uint32_t seed) {
  const std::uint64_t length = HeaderLength(input);
  if (seed % 8 == 0 || input.size() < kLengthBytes || length > input.size() - kLengthBytes) {
    return MutateBytes(input);
  }
  return FileOf(MutateBytes(input.substr(kLengthBytes, length)),
                input.substr(kLengthBytes + length));
}

}  // namespace paramd::fuzz
