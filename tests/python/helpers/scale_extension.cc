// A native kernel as libraries write them: it takes its tensors' addresses in C++.
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstdint>

// out[row][column] = rows[row][column] * weight[column]. Returns an error's text, or None.
extern "C" PyObject* Scale(PyObject* rows, PyObject* weight, PyObject* out) {
  try {
    const at::Tensor& factors = THPVariable_Unpack(weight);
    const float* const from = THPVariable_Unpack(rows).const_data_ptr<float>();
    auto* const to = THPVariable_Unpack(out).data_ptr<float>();
    for (std::int64_t i = 0; i < THPVariable_Unpack(out).numel(); ++i) {
      to[i] = from[i] * factors.data_ptr<float>()[i % factors.numel()];
    }
    Py_RETURN_NONE;
  } catch (const c10::Error& error) {
    return PyUnicode_FromString(error.what_without_backtrace());
  }
}
