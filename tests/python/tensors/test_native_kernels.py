"""Kernels that take a weight's address: a C++ extension, and Triton's under its interpreter."""

import concurrent.futures
import contextlib
import ctypes
import functools
import importlib
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from support import assert_close, assert_matches, sgd, trainer, wait_until

WIDTH = 8
needs_cpp_loans = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="an older torch cannot lend to C++"
)


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    pytest.importorskip("torch", minversion="2.12", reason="an older torch cannot lend to C++")
    library = tmp_path_factory.mktemp("extension") / "scale.so"
    source = Path(__file__).parents[1] / "helpers" / "scale_extension.cc"
    folder = Path(torch.__file__).parent
    includes = [f"-I{folder}/include", f"-I{sysconfig.get_path('include')}"]
    links = [f"-L{folder}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(
        ["c++", "-std=c++20", "-shared", "-fPIC", *includes, source, *links, "-o", library],
        check=True,
    )
    native = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 4)(("Scale", ctypes.PyDLL(library)))

    def scale(rows, weight, out=None):
        out = torch.empty_like(rows) if out is None else out
        if error := native(rows.contiguous(), weight, out):
            raise RuntimeError(error)
        return out

    return scale


@pytest.fixture
def triton_kernel(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton", reason="this build of torch brings no Triton")
    return importlib.import_module("scale_triton").scale


def by_address(rows, weight):
    """Asks for the address as Triton's launcher does on a GPU."""
    values = (ctypes.c_float * WIDTH).from_address(weight.data_ptr())
    return rows * torch.tensor(list(values))


def as_cpp_does(rows, weight):
    """Takes the address from the storage, which no Python code can intercept."""
    address = weight.untyped_storage().data_ptr() + weight.storage_offset() * weight.itemsize
    return rows * torch.tensor(list((ctypes.c_float * WIDTH).from_address(address)))


@pytest.fixture(
    params=[pytest.param("extension", marks=pytest.mark.slow), "triton_kernel", "address"]
)
def scale(request):
    return by_address if request.param == "address" else request.getfixturevalue(request.param)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, weight, kernel):
        context.save_for_backward(rows, weight)
        context.kernel = kernel
        return kernel(rows, weight)

    @staticmethod
    def backward(context, gradient):
        rows, weight = context.saved_tensors
        return context.kernel(gradient.contiguous(), weight), (gradient * rows).sum(0), None


BOUND_BEFORE_ATTACH = Scale.apply


class Block(nn.Module):
    """Passes its own weight, and a view of a child's, as Mamba's mixer does."""

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.child = nn.Linear(WIDTH, WIDTH)

    def forward(self, rows):
        rows = BOUND_BEFORE_ATTACH(self.child(rows), self.weight, self.kernel)
        return Scale.apply(rows, self.child.weight[3], self.kernel)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("options", [{}, {"transport": "grpc", "cache_bytes": 0}])
def test_a_kernel_trains_as_in_plain_pytorch(attach, scale, options, reentrant):
    reference = nn.Sequential(Block(scale), Block(scale))
    model, optimizer, job, _ = trainer(attach, reference, **options)
    rows = torch.randn(4, WIDTH, requires_grad=True)
    for each, its_optimizer in ((model, optimizer), (reference, sgd(reference))):
        call = (
            each
            if reentrant is None
            else functools.partial(checkpoint, each, use_reentrant=reentrant)
        )
        for _ in range(3):
            call(rows).sum().backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    assert_matches(job, reference)
    for weight in model.parameters():
        with pytest.raises(RuntimeError, match="has no address here"):
            weight.data_ptr()


class Direct(Block):
    def forward(self, rows, meanwhile=lambda: None):
        meanwhile()
        return self.kernel(rows, self.weight)


def test_a_module_may_call_a_kernel_without_autograd(attach, scale):
    reference, rows = Direct(scale), torch.randn(4, WIDTH)
    model = trainer(attach, reference).model
    reader = Direct(scale)
    attach(reader, resume=True)
    with torch.inference_mode():
        assert_close([model(rows), reader(rows)], [reference(rows)] * 2)


def test_a_childs_address_can_be_asked_for(attach):
    reference, rows = Direct(None), torch.randn(4, WIDTH)
    model = trainer(attach, reference).model
    model.kernel = lambda rows, _: by_address(rows, model.child.bias)
    with torch.no_grad():
        assert_close(model(rows), rows * reference.child.bias)


@pytest.mark.slow
def test_an_address_is_taken_back_when_a_step_changes_the_weight(attach, extension):
    model, optimizer, _, _ = trainer(attach, Direct(extension))

    def step():
        model.weight.sum().backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match=r"'weight'.*has no address here"):
        model(torch.randn(4, WIDTH), step)


def test_an_interrupted_call_keeps_no_address(attach):
    def interrupt():
        raise KeyboardInterrupt

    model = trainer(attach, Direct(by_address)).model
    with pytest.raises(KeyboardInterrupt):
        model(torch.randn(4, WIDTH), interrupt)
    with pytest.raises(RuntimeError, match="has no address here"):
        model.weight.untyped_storage().data_ptr()


@pytest.mark.parametrize("options", [{}, {"transport": "grpc"}])
@pytest.mark.parametrize("kind", [Direct, Block])
def test_a_kernel_that_writes_a_weight_is_refused_and_changes_nothing(attach, kind, options):
    def negate(rows, weight):
        values = (ctypes.c_float * WIDTH).from_address(weight.data_ptr())
        values[:] = [-value for value in values]
        return rows.clone()

    reference, rows = kind(by_address), torch.randn(4, WIDTH)
    model, _, job, _ = trainer(attach, reference, **options)
    model(rows)
    model.kernel = negate
    with pytest.raises(RuntimeError, match=r"a kernel changed parameter '(child\.)?weight'"):
        model(rows)
    model.kernel = by_address
    assert_close(model(rows), reference(rows))
    assert_matches(job, reference)


@pytest.mark.slow
def test_a_write_by_cpp_is_refused(attach, extension):
    model = trainer(attach, Direct(lambda rows, weight: extension(rows, rows, weight))).model
    with pytest.raises(RuntimeError, match="a kernel changed parameter 'weight'"):
        model(torch.randn(WIDTH))


def test_a_nan_is_no_write(attach):
    reference = Direct(by_address)
    reference.weight.data[0] = torch.nan
    assert trainer(attach, reference).model(torch.ones(WIDTH)).isnan().sum() == 1


def has_address(weight):
    with contextlib.suppress(RuntimeError):
        return weight.untyped_storage().data_ptr() != 0
    return False


@needs_cpp_loans
@pytest.mark.parametrize(
    ("use", "expected"),
    [(torch.sum, [True, False]), (torch.empty_like, [True, True]), (torch.t, [True, True])],
)
def test_a_module_that_computes_with_torch_is_lent_only_one_copy(attach, use, expected):
    seen = []

    def kernel(rows, weight):
        seen.append(has_address(weight))
        return use(weight)

    reference, rows = Direct(kernel), torch.ones(WIDTH)
    model = trainer(attach, reference).model
    for _ in range(2):
        model(rows)
    assert seen == expected
    model.kernel = by_address
    assert_close(model(rows), reference.weight)


@needs_cpp_loans
def test_a_function_may_mix_torch_with_cpp(attach):
    def kernel(rows, weight):
        return as_cpp_does(rows, weight) * weight.mean()

    reference = Direct(lambda rows, weight: Scale.apply(rows, weight, kernel))
    model, optimizer, job, _ = trainer(attach, reference)
    for each, its_optimizer in ((model, optimizer), (reference, sgd(reference))):
        for _ in range(3):
            each(torch.ones(2, WIDTH)).mean().backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    assert_matches(job, reference)


@needs_cpp_loans
def test_threads_of_a_reader_each_get_their_own_step(attach):
    reference, rows = Direct(as_cpp_does), torch.ones(WIDTH)
    model, optimizer, _, _ = trainer(attach, reference)
    reader = Direct(as_cpp_does)
    job = attach(reader, resume=True)
    later = []

    def step_and_call_again():
        model.weight.sum().backward()
        optimizer.step()
        wait_until(lambda: job.step == 1)
        later.append(pool.submit(reader, rows))
        concurrent.futures.wait(later, timeout=0.5)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first = reader(rows, lambda: pool.submit(step_and_call_again).result())
    assert_close([first, later[0].result()], [reference.weight, reference.weight - 0.1])


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, rows):
        return rows.sin() * self.weight


def save_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_SAVE)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, rows: checkpoint(
            model, rows, use_reentrant=False, context_fn=save_everything
        ),
        lambda model, rows: torch.func.vmap(model)(rows),
        lambda model, rows: torch.compile(model, backend="aot_eager")(rows),
    ],
    ids=["selective checkpoint", "vmap", "compile"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_transforms_do_not_see_the_copies(attach, call):
    reference, rows = nn.Sequential(Gain(), Gain()), torch.randn(4, WIDTH)
    model, optimizer, job, _ = trainer(attach, reference)
    for each, its_optimizer in ((model, optimizer), (reference, sgd(reference))):
        for _ in range(2):
            call(each, rows).sum().backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    assert_matches(job, reference)


def test_record_stream_is_no_write(attach):
    reference = Block(None)
    model = trainer(attach, reference).model
    for weight in (model.weight, model.weight.data, model.child.weight.t()):
        weight.record_stream(torch.Stream("cpu"))
    assert_close(model.weight.clone(), reference.weight)


def test_other_models_functions_still_compile_whole(attach):
    trainer(attach, Block(None))
    rows, weight = torch.randn(4, WIDTH), torch.randn(WIDTH, requires_grad=True)
    compiled = torch.compile(
        lambda: Scale.apply(rows, weight, torch.mul), backend="eager", fullgraph=True
    )
    compiled().sum().backward()
    assert_close(weight.grad, rows.sum(0))
