// Cuts rows into the bands that threads claim. The cuts depend on the sizes alone.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "kernels/cpu/threads.h"

namespace paramd::kernels::cpu {

class Bands {
 public:
  // There are at most `most` bands. A large input thus gets large bands, so that two threads seldom
  // work in the same huge page.
  Bands(std::size_t rows, std::size_t width, std::size_t most = 256) : rows_(rows) {
    constexpr std::size_t kLeastElements = std::size_t{1} << 15;
    const std::size_t least_rows = kLeastElements / std::max<std::size_t>(width, 1);
    band_rows_ = std::max({least_rows, (rows + most - 1) / most, std::size_t{1}});
  }

  std::size_t count() const { return (rows_ + band_rows_ - 1) / band_rows_; }

  // Calls `visit(band, begin, end)` for each band.
  template <typename Visit>
  void ForEach(Threads& threads, const Visit& visit) const {
    if (rows_ == 0) return;
    std::atomic<std::size_t> next = 0;
    threads.Share(count() - 1, [&] {
      for (std::size_t band = next++; band < count(); band = next++) {
        visit(band, band * band_rows_, std::min(rows_, (band + 1) * band_rows_));
      }
    });
  }

  // Calls `kernel(pass, begin, end)` for each band.
  template <typename Pass>
  void Run(void (*kernel)(const Pass&, std::size_t, std::size_t), const Pass& pass,
           Threads& threads) const {
    ForEach(threads, [&](std::size_t /*band*/, auto... range) { kernel(pass, range...); });
  }

 private:
  std::size_t rows_;
  std::size_t band_rows_;
};

}  // namespace paramd::kernels::cpu
