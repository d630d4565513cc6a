#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "core/check.h"

namespace paramd {

struct DeviceId {
  enum class Kind : std::uint8_t { kHost, kCuda };

  Kind kind = Kind::kHost;
  int index = 0;

  // Accepts "cpu", "cuda" (the first GPU) or "cuda:N".
  static absl::StatusOr<DeviceId> Parse(const std::string& name);
  std::string ToString() const;

  bool is_host() const { return kind == Kind::kHost; }
  bool operator==(const DeviceId&) const = default;
};

// Keeps some memory alive. Asynchronous calls hold it until they no longer touch that memory, and
// may drop it on any thread.
using Owner = std::shared_ptr<const void>;

// A range of bytes on some device. It owns nothing, and offers no pointer to dereference unless
// the memory is the host's.
class View {
 public:
  View() = default;
  View(DeviceId device, const void* address, std::size_t size)
      : device_(device),
        address_(static_cast<std::byte*>(const_cast<void*>(address))),
        size_(size) {}

  template <typename T>
  static View OfHost(std::span<T> values) {
    return {DeviceId{}, values.data(), values.size_bytes()};
  }

  DeviceId device() const { return device_; }
  bool on_host() const { return device_.is_host(); }
  std::size_t size() const { return size_; }

  View Slice(std::size_t offset, std::size_t size) const {
    PARAMD_CHECK(offset <= size_ && size <= size_ - offset);
    return {device_, address_ + offset, size};
  }

  // The caller must have waited for the stream work that touches these bytes.
  std::span<std::byte> HostBytes() const {
    PARAMD_CHECK(on_host());
    return {address_, size_};
  }

  // Pass the pointer only to a kernel, or a library, that runs on device().
  template <typename T = void>
  T* KernelArgument() const {
    return reinterpret_cast<T*>(address_);
  }

 private:
  DeviceId device_;
  std::byte* address_ = nullptr;
  std::size_t size_ = 0;
};

// Memory together with what keeps it alive.
struct Buffer {
  View view;
  Owner owner;

  Buffer Slice(std::size_t offset, std::size_t size) const {
    return {view.Slice(offset, size), owner};
  }
};

}  // namespace paramd
