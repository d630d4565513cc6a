#include "transport/nccl/library.h"

#include <dlfcn.h>

#include "core/status.h"

namespace paramd::transport::nccl {
namespace {

template <typename Function>
absl::Status Find(void* handle, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(handle, name));
  if (function != nullptr) return absl::OkStatus();
  return FailedPrecondition("libnccl.so.2 has no ", name, "; paramd needs NCCL 2.14 or later");
}

absl::StatusOr<Library> Open() {
  void* const handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return FailedPrecondition("cannot load NCCL (", dlerror(),
                              "); install it, or put its folder on LD_LIBRARY_PATH");
  }
  Library library{};
  RETURN_IF_ERROR(Find(handle, "ncclGetUniqueId", library.get_unique_id));
  RETURN_IF_ERROR(Find(handle, "ncclCommInitRankConfig", library.init_rank));
  RETURN_IF_ERROR(Find(handle, "ncclCommGetAsyncError", library.get_async_error));
  RETURN_IF_ERROR(Find(handle, "ncclCommAbort", library.abort));
  RETURN_IF_ERROR(Find(handle, "ncclSend", library.send));
  RETURN_IF_ERROR(Find(handle, "ncclRecv", library.receive));
  RETURN_IF_ERROR(Find(handle, "ncclGetErrorString", library.get_error_string));
  return library;
}

}  // namespace

absl::StatusOr<const Library*> Library::Load() {
  static const auto& loaded = *new absl::StatusOr<Library>(Open());
  RETURN_IF_ERROR(loaded.status());
  return &*loaded;
}

absl::Status Library::ToStatus(Result result) const {
  if (result == kSuccess || result == kInProgress) return absl::OkStatus();
  return Unavailable("NCCL failed: ", get_error_string(result));
}

}  // namespace paramd::transport::nccl
