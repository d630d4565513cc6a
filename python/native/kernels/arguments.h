// Converts torch's tensors, by DLPack, to the kernels' arguments. paramd.ops has already reported
// the user's mistakes. The checks here keep a bug in paramd.ops from touching the wrong memory.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstddef>
#include <stdexcept>
#include <string>

#include "kernels/training.h"
#include "python/native/kernels/launcher.h"

namespace paramd::python {

namespace nb = nanobind;

// It is invalid where Python passed None, and then becomes a null pointer.
using Array = nb::ndarray<>;

inline void Require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("paramd.ops: ") + what);
}

inline nb::dlpack::dtype ToDlpack(kernels::FloatType type) {
  using Code = nb::dlpack::dtype_code;
  const Code code = type == kernels::FloatType::kBF16 ? Code::Bfloat : Code::Float;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * SizeOf(type)), 1};
}

class Arguments {
 public:
  // `leader` gives the shape: its last dimension is the width, and the others multiply to the rows.
  Arguments(const Launcher& launcher, const Array& leader) : launcher_(launcher) {
    Require(leader.is_valid() && leader.ndim() > 0, "a tensor has no dimension");
    width_ = leader.shape(leader.ndim() - 1);
    for (std::size_t i = 0; i + 1 < leader.ndim(); ++i) rows_ *= leader.shape(i);
  }

  std::size_t rows() const { return rows_; }
  std::size_t width() const { return width_; }

  kernels::Input In(const Array& array) const { return Const(Out(array)); }
  kernels::Output Out(const Array& array) const { return RowsOf(array, rows_); }
  kernels::Input VectorIn(const Array& array) const { return Const(VectorOut(array)); }
  kernels::Output VectorOut(const Array& array) const { return RowsOf(array, 1); }

  template <typename Element>
  Element* Flat(const Array& array, std::size_t count) const {
    if (!array.is_valid()) return nullptr;
    Require(array.dtype() == nb::dtype<Element>(), "a tensor has the wrong dtype");
    Require(array.size() == count && IsDense(array, 0), "a tensor has the wrong layout");
    return static_cast<Element*>(Data(array));
  }

  // `shape` is [batch, heads, tokens, width]. An input may have 1 in place of the first two.
  template <typename Void>
  kernels::Heads<Void> HeadsOf(const Array& array, std::array<std::size_t, 4> shape) const {
    Require(array.is_valid() && array.ndim() == 4 && IsDense(array, 3), "a tensor has no heads");
    for (std::size_t i = 0; i < 4; ++i) {
      const bool repeats = std::is_const_v<Void> && i < 2 && array.shape(i) == 1;
      Require(array.shape(i) == shape[i] || repeats, "a tensor has the wrong shape");
    }
    return {Data(array), TypeOf(array), Stride(array, 0), Stride(array, 1), Stride(array, 2)};
  }

 private:
  static kernels::Input Const(kernels::Output rows) { return {rows.data, rows.type, rows.stride}; }

  static std::size_t Stride(const Array& array, std::size_t dimension) {
    return array.shape(dimension) > 1 ? array.stride(dimension) : 0;
  }

  // Whether the dimensions from `first` on are contiguous.
  static bool IsDense(const Array& array, std::size_t first) {
    std::size_t elements = 1;
    for (std::size_t i = array.ndim(); i-- > first; elements *= array.shape(i)) {
      if (array.shape(i) > 1 && Stride(array, i) != elements) return array.size() == 0;
    }
    return true;
  }

  static kernels::FloatType TypeOf(const Array& array) {
    using enum kernels::FloatType;
    for (const kernels::FloatType type : {kBF16, kF16}) {
      if (array.dtype() == ToDlpack(type)) return type;
    }
    Require(array.dtype() == ToDlpack(kF32), "a tensor has the wrong dtype");
    return kF32;
  }

  void* Data(const Array& array) const {
    const bool on_gpu = array.device_type() == nb::device::cuda::value;
    const bool on_host = array.device_type() == nb::device::cpu::value ||
                         array.device_type() == nb::device::cuda_host::value;
    Require(launcher_.on_gpu() ? on_gpu && array.device_id() == launcher_.gpu() : on_host,
            "a tensor is on the wrong device");
    Require(array.data() != nullptr || array.size() == 0, "a tensor has no memory");
    return array.data();
  }

  // A matrix may have any distance between its rows. Other tensors are contiguous.
  kernels::Output RowsOf(const Array& array, std::size_t rows) const {
    if (!array.is_valid()) return {};
    const bool is_matrix = array.ndim() == 2;
    Require(array.ndim() > 0 && array.shape(array.ndim() - 1) == width_ &&
                array.size() == rows * width_ && IsDense(array, is_matrix ? 1 : 0),
            "a tensor has the wrong layout");
    return {Data(array), TypeOf(array), is_matrix ? Stride(array, 0) : width_};
  }

  const Launcher& launcher_;
  std::size_t rows_ = 1;
  std::size_t width_;
};

}  // namespace paramd::python
