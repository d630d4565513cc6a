#include "kernels/cpu/copy.h"

#include <algorithm>
#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace paramd::kernels::cpu {

void CopyPastCache(std::byte* to, std::span<const std::byte> from) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t kLineBytes = 64;
  done = std::min(from.size(), -reinterpret_cast<std::uintptr_t>(to) % kLineBytes);
  std::ranges::copy(from.first(done), to);
  const std::size_t lines_end = from.size() - ((from.size() - done) % kLineBytes);
  for (; done < lines_end; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[done])));
  }
  _mm_sfence();  // Locks do not order streaming stores, so they need a fence.
#endif
  std::ranges::copy(from.subspan(done), to + done);
}

}  // namespace paramd::kernels::cpu
