#include "core/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "core/dtype.h"
#include "core/limits.h"
#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace paramd::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little, "files hold memory as it is");

using Json = nlohmann::json;

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

absl::StatusOr<std::uint64_t> ByteCount(const Tensor& tensor) {
  const absl::StatusOr<std::uint64_t> count = CountElements(tensor.shape);
  if (!count.ok()) return Annotate(count.status(), "tensor " + Quoted(tensor.name));
  if (SizeOf(tensor.dtype) == 0) {
    return InvalidArgument("tensor ", Quoted(tensor.name), " has no known dtype");
  }
  return *count * SizeOf(tensor.dtype);
}

absl::StatusOr<std::string> JsonString(const std::string& text) {
  if (!IsUtf8(text)) return InvalidArgument(Quoted(text), " is not UTF-8");
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

struct EncodedHeader {
  std::string bytes;  // The header's length comes first.
  std::uint64_t data_bytes = 0;
};

absl::StatusOr<EncodedHeader> EncodeHeader(std::span<const Tensor> tensors,
                                           const Metadata& metadata) {
  std::vector<std::string> pairs;
  for (const auto& [key, value] : metadata) {
    ASSIGN_OR_RETURN(const std::string json_key, JsonString(key));
    ASSIGN_OR_RETURN(const std::string json_value, JsonString(value));
    pairs.push_back(absl::StrCat(json_key, ":", json_value));
  }
  std::string text(kLengthBytes, '\0');
  absl::StrAppend(&text, "{\"", kMetadataKey, "\":{", absl::StrJoin(pairs, ","), "}");

  absl::flat_hash_set<absl::string_view> names = {kMetadataKey};
  std::uint64_t end = 0;
  for (const Tensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      return InvalidArgument("the name ", Quoted(tensor.name), " is repeated or reserved");
    }
    ASSIGN_OR_RETURN(const std::string name, JsonString(tensor.name));
    ASSIGN_OR_RETURN(const std::uint64_t bytes, ByteCount(tensor));
    absl::StrAppend(&text, ",", name, R"(:{"dtype":")", v1::DType_Name(tensor.dtype),
                    R"(","shape":[)", absl::StrJoin(tensor.shape, ","), R"(],"data_offsets":[)",
                    end, ",", end + bytes, "]}");
    end += bytes;
  }
  text += '}';
  while (text.size() % kLengthBytes != 0) text += ' ';

  const std::uint64_t length = text.size() - kLengthBytes;
  if (length > kMaxHeaderBytes) {
    return InvalidArgument("the header would exceed ", kMaxHeaderBytes, " bytes");
  }
  std::memcpy(text.data(), &length, kLengthBytes);
  return EncodedHeader{.bytes = std::move(text), .data_bytes = end};
}

// Takes the JSON token by token. Unlike a tree, that shows repeated keys, and stops at the first
// token out of place however deep or long the rest is.
class HeaderParser final : public Json::json_sax_t {
 public:
  // The offsets that it returns count from the start of the data, not of the file.
  static absl::StatusOr<Header> Parse(std::string_view json) {
    HeaderParser parser;
    if (!Json::sax_parse(json, static_cast<Json::json_sax_t*>(&parser))) {
      return DataLoss(parser.error_);
    }
    return std::move(parser.header_);
  }

  bool start_object(std::size_t /*elements*/) override {
    if (place_ == Place::kOutside) return Enter(Place::kTop);
    if (place_ != Place::kTop) return Unexpected("an object");
    fields_.clear();
    if (name_ == kMetadataKey) return Enter(Place::kMetadata);
    header_.tensors.emplace_back().tensor.name = name_;
    return Enter(Place::kTensor);
  }

  bool key(std::string& key) override {
    const bool top = place_ == Place::kTop;
    (top ? name_ : field_) = key;
    return (top ? names_ : fields_).insert(key).second || Fail("it repeats the key ", Quoted(key));
  }

  bool end_object() override {
    if (place_ == Place::kTensor && fields_.size() != 3) {
      return Fail(Quoted(name_), " lacks dtype, shape or data_offsets");
    }
    return Enter(place_ == Place::kTop ? Place::kOutside : Place::kTop);
  }

  bool string(std::string& value) override {
    if (place_ == Place::kMetadata) {
      header_.metadata[field_] = value;
      return true;
    }
    if (place_ != Place::kTensor || field_ != "dtype") return Unexpected("a string");
    Tensor& tensor = header_.tensors.back().tensor;
    tensor.is_float8 = value.starts_with("F8_");
    v1::DType& dtype = tensor.dtype;
    return (v1::DType_Parse(tensor.is_float8 ? "U8" : value, &dtype) && SizeOf(dtype) != 0) ||
           Fail(Quoted(name_), " has the unsupported dtype ", Quoted(value));
  }

  bool start_array(std::size_t /*elements*/) override {
    if (place_ != Place::kTensor || (field_ != "shape" && field_ != "data_offsets")) {
      return Unexpected("a list");
    }
    numbers_.clear();
    return Enter(Place::kList);
  }

  bool number_unsigned(std::uint64_t value) override {
    if (place_ != Place::kList || !std::in_range<std::int64_t>(value)) {
      return Unexpected("a number");
    }
    numbers_.push_back(static_cast<std::int64_t>(value));
    return numbers_.size() <= kMaxDimensions || Unexpected("a long list");
  }

  bool end_array() override {
    StoredTensor& stored = header_.tensors.back();
    if (field_ == "shape") {
      stored.tensor.shape = numbers_;
    } else if (numbers_.size() == 2 && numbers_[0] <= numbers_[1]) {
      stored.offset = static_cast<std::uint64_t>(numbers_[0]);
      stored.bytes = static_cast<std::uint64_t>(numbers_[1] - numbers_[0]);
    } else {
      return Fail("the data_offsets of ", Quoted(name_), " are not a range");
    }
    return Enter(Place::kTensor);
  }

  bool null() override {
    return (place_ == Place::kTop && name_ == kMetadataKey) || Unexpected("null");
  }
  bool boolean(bool /*value*/) override { return Unexpected("a boolean"); }
  bool number_integer(std::int64_t /*value*/) override { return Unexpected("a negative number"); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return Unexpected("a real number");
  }
  bool binary(Json::binary_t& /*value*/) override { return Unexpected("binary data"); }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return Fail("its header is not JSON at byte ", position);
  }

 private:
  enum class Place : std::uint8_t { kOutside, kTop, kMetadata, kTensor, kList };

  bool Enter(Place place) {
    place_ = place;
    return true;
  }
  bool Fail(const auto&... parts) {
    error_ = absl::StrCat(parts...);
    return false;
  }
  bool Unexpected(const char* what) {
    return Fail("the entry ", Quoted(name_), " has ", what, " out of place");
  }

  Header header_;
  Place place_ = Place::kOutside;
  std::string name_;   // The latest key at the top.
  std::string field_;  // The latest key below that.
  absl::flat_hash_set<std::string> names_;
  absl::flat_hash_set<std::string> fields_;
  std::vector<std::int64_t> numbers_;
  std::string error_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<FileWriter>> Create(const std::filesystem::path& path,
                                                   std::span<const Tensor> tensors,
                                                   const Metadata& metadata) {
  const absl::StatusOr<EncodedHeader> header = EncodeHeader(tensors, metadata);
  if (!header.ok()) return Annotate(header.status(), "cannot write " + Printable(path));
  ASSIGN_OR_RETURN(std::unique_ptr<FileWriter> writer,
                   FileWriter::Create(path, header->bytes.size() + header->data_bytes));
  RETURN_IF_ERROR(writer->Append(std::as_bytes(std::span(header->bytes))));
  return writer;
}

absl::StatusOr<Header> ParseHeader(std::string_view json, std::uint64_t data_bytes) {
  // The JSON library would skip a byte order mark, and take a NUL for the end.
  if (!json.starts_with('{') || json.find('\0') != std::string_view::npos) {
    return DataLoss("its header is not a JSON object");
  }
  ASSIGN_OR_RETURN(Header header, HeaderParser::Parse(json));
  std::ranges::stable_sort(header.tensors, {}, [](const StoredTensor& stored) {
    return std::pair(stored.offset, stored.bytes);
  });
  std::uint64_t end = 0;
  for (StoredTensor& stored : header.tensors) {
    const Tensor& tensor = stored.tensor;
    const absl::StatusOr<std::uint64_t> bytes = ByteCount(tensor);
    if (!bytes.ok()) return DataLoss(bytes.status().message());
    if (*bytes != stored.bytes) {
      return DataLoss(Quoted(tensor.name), " has ", stored.bytes, " bytes, which is not ",
                      FormatShape(tensor.shape), " of ", DTypeName(tensor.dtype));
    }
    if (stored.offset != end) {
      return DataLoss("there is a gap or an overlap before ", Quoted(tensor.name));
    }
    end += stored.bytes;
    stored.offset += kLengthBytes + json.size();
  }
  if (end != data_bytes) {
    return DataLoss("it has ", data_bytes, " bytes of data, but its header describes ", end);
  }
  return header;
}

absl::StatusOr<Header> ReadHeader(Source& file) {
  const std::string context = Printable(file.path()) + " is not valid safetensors";
  ASSIGN_OR_RETURN(const std::uint64_t size, file.Size());
  if (size < kLengthBytes) return DataLoss(context, ": it has only ", size, " bytes");
  std::uint64_t length = 0;
  RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(&length, 1))));
  if (length > std::min(kMaxHeaderBytes, size - kLengthBytes)) {
    return DataLoss(context, ": it claims a header of ", length, " bytes");
  }
  std::string json(length, '\0');
  RETURN_IF_ERROR(file.ReadAt(kLengthBytes, std::as_writable_bytes(std::span(json))));
  absl::StatusOr<Header> header = ParseHeader(json, size - kLengthBytes - length);
  if (!header.ok()) return Annotate(header.status(), context);
  return header;
}

}  // namespace paramd::safetensors
