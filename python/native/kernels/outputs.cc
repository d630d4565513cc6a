#include "python/native/kernels/outputs.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <new>

#include "core/limits.h"
#include "core/mapping.h"
#include "core/recycler.h"
#include "python/native/kernels/arguments.h"

namespace paramd::python {
namespace {

constexpr std::size_t kMaxKeptBytes = 256 * kMiB;

// Rounds up to one of four sizes for each doubling, so that batches of varying length reuse
// buffers.
std::size_t SizeClass(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 4, 1);
  return bytes > kMaxKeptBytes ? bytes : (bytes + step - 1) / step * step;
}

}  // namespace

nb::ndarray<nb::pytorch> NewOutput(kernels::FloatType type, const std::vector<std::size_t>& shape,
                                   const std::vector<std::int64_t>& strides) {
  static const auto kRecycler = std::make_shared<Recycler>(MapPrivate, kMaxKeptBytes);
  Require(strides.empty() || strides.size() == shape.size(), "an output has the wrong strides");
  std::size_t bytes = SizeOf(type);
  for (const std::size_t size : shape) bytes *= size;
  absl::StatusOr<Buffer> memory = kRecycler->Allocate(SizeClass(bytes));
  if (!memory.ok()) throw std::bad_alloc();
  const nb::capsule owner(new Owner(std::move(memory->owner)),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return {memory->view.KernelArgument(),
          shape.size(),
          shape.data(),
          owner,
          strides.empty() ? nullptr : strides.data(),
          ToDlpack(type),
          nb::device::cpu::value};
}

void ReleasePages(const nb::ndarray<nb::c_contig, nb::device::cpu>& tensor) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* start = tensor.data();
  std::size_t bytes = tensor.nbytes();
  if (std::align(page, page, start, bytes) != nullptr)
    madvise(start, bytes / page * page, MADV_DONTNEED);
}

}  // namespace paramd::python
