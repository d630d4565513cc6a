"""Trains one tensor through the emulated extension: `emulated_trainer.py FOLDER ADDRESS`.

torch cannot use the emulated GPUs, so this plays its part: DLPack, an allocator and a stream.
"""

import ctypes
import importlib
import json
import sys
import types
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_void_p

import numpy

CUDA, GPU = 2, 1  # DLPack's device type, and the index.


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int), ("device_id", c_int), ("ndim", c_int)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16), ("shape", POINTER(c_int64))),
        *((name, c_void_p) for name in ("strides", "byte_offset", "manager", "deleter")),
    )


def python_api(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class GpuArray:
    def __init__(self, count, code=2, bits=32):
        self.data = c_void_p()
        assert cuda.cudaMalloc(byref(self.data), c_size_t(count * bits // 8)) == 0
        self.tensor = DLManagedTensor(self.data, CUDA, GPU, 1, code, bits, 1, (c_int64 * 1)(count))
        everything.append(self)

    def __dlpack__(self, **options):
        new = python_api("PyCapsule_New", ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
        return new(ctypes.addressof(self.tensor), b"dltensor", None)


def from_dlpack(exported):
    capsule = exported.__dlpack__() if hasattr(exported, "__dlpack__") else exported
    unwrap = python_api("PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = DLManagedTensor.from_address(unwrap(capsule, b"dltensor"))
    assert (tensor.device_type, tensor.device_id) == (CUDA, GPU)
    return types.SimpleNamespace(data=c_void_p(tensor.data), owner=capsule)


def allocate(size):
    if not has_room:
        raise RuntimeError("no room")
    return GpuArray(size, code=1, bits=8)


def copy_later(to, source):
    assert cuda.cudaMemcpyAsync(to, source, c_size_t(12), 4, stream) == 0


folder, address = sys.argv[1:]
sys.path.insert(0, folder)
for module in ("torch", "torch.utils", "torch.utils.dlpack"):
    sys.modules[module] = types.SimpleNamespace(from_dlpack=from_dlpack)
native = importlib.import_module("_native")
cuda = ctypes.CDLL("libemulated_cuda.so")
everything, has_room, stream = [], True, c_void_p()
cuda.cudaSetDevice(GPU)
cuda.cudaStreamCreateWithFlags(byref(stream), 1)

device = native.Device(f"cuda:{GPU}", allocate)
spec = native.JobSpec(
    [native.TensorSpec("w", [], [], [3], "float32", 0)], "sgd", 1, {}, False, False
)
origin = (lambda: [[(0, "weight", numpy.float32([1, 2, 3]))]], native.Contents([], {}, []), 0)
policy = native.JobPolicy(
    snapshot_every_steps=None,
    snapshot_every_seconds=None,
    keep_snapshots=None,
    slot_timeout=None,
    script=None,
)
job = native.Job(
    address,
    None,
    "job",
    spec,
    device,
    *origin,
    0,
    1,
    False,
    "auto",
    0,
    60,
    60,
    policy,
    lambda _: None,
)
group = native.Group()
group.lr = 0.5

weights = numpy.zeros((3, 3), numpy.float32)
for row in weights:
    weight, gradient = job.fetch(0, device, stream.value), GpuArray(3)
    copy_later(c_void_p(row.ctypes.data), weight.data)
    copy_later(gradient.data, weight.data)
    job.scatter(0, gradient, device, stream.value)
    job.finish_step(
        native.SlotReport(
            groups=[group],
            max_grad_norm=0,
            loss_scale=1,
            items=1,
            trainer_state=b"",
            changed_buffers={},
            data_orders={},
            edits=[],
            figures=native.SlotFigures(samples=0, tokens=0, loss=None, final_step=0, output_dir=""),
        )
    )

has_room, refusal = False, ""
try:
    job.fetch(0, device, stream.value)
except native.Error as error:
    refusal = str(error)
print(json.dumps({"weights": weights.tolist(), "route": job.routes[0], "refusal": refusal}))
job.close()
