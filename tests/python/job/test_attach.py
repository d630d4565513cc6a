"""What attach accepts, what it refuses, and where a job's first values come from."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import paramd
from support import (
    adamw,
    assert_equal,
    assert_matches,
    batch,
    batch_norm_net,
    in_threads,
    loss_of,
    mlp,
    sgd,
    train,
    trainer,
)


class Quantized(nn.Parameter):
    pass


def test_environment_gives_the_defaults_and_arguments_win(cluster, job_name, monkeypatch):
    monkeypatch.setenv("PARAMD_ADDRESS", cluster.address)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    reference = mlp()

    def run(rank):
        model = copy.deepcopy(reference)
        optimizer = sgd(model)
        with paramd.attach(model, optimizer, name=job_name, rank=None if rank else 0) as job:
            train(model, optimizer, 1, rank, 2)
            return job.state_dict()

    states = in_threads(run, [0, 1])
    train(reference, sgd(reference), 1)
    torch.testing.assert_close(states, [reference.state_dict()] * 2)


def test_trainers_with_different_seeds_see_the_creators_values(attach):
    models = [nn.Embedding(101, 32, padding_idx=0) for _ in range(3)]
    candidates = [model.weight.detach().clone() for model in models]
    in_threads(
        lambda rank: attach(models[rank], sgd(models[rank]), rank=rank, world_size=3), [0, 1, 2]
    )
    seen = [model.weight.detach().clone() for model in models]
    assert_equal(seen, [seen[0]] * 3)
    assert sum(torch.equal(seen[0], candidate) for candidate in candidates) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"address": None}, ValueError, "PARAMD_ADDRESS"),
        ({"address": "no port"}, paramd.Error, "no port"),
        ({"name": ""}, paramd.Error, "name"),
        ({"name": "x" * 1000}, paramd.Error, "name"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
        ({"dtype": torch.int8}, ValueError, "dtype"),
        ({"device": "cuda:99"}, paramd.Error, "cannot use device 'cuda:99'"),
        ({"device": "mps"}, paramd.Error, "cpu or cuda"),
        ({"transport": "nccl"}, paramd.Error, "needs a trainer on a GPU"),
        ({"transport": "pigeon"}, paramd.Error, "pigeon"),
        ({"max_grad_norm": -1}, ValueError, "max_grad_norm"),
        ({"max_grad_norm": float("nan")}, ValueError, "max_grad_norm"),
        ({"cache_bytes": -1}, ValueError, "cache_bytes"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"stateful": {"count": 3}}, TypeError, "count"),
        ({"weights": "no-such-folder"}, FileNotFoundError, "no-such-folder"),
    ],
)
def test_failed_attach_leaves_model_and_optimizer_alone(attach, options, error, message):
    reference = mlp()
    model = copy.deepcopy(reference)
    optimizer, plain = adamw(model), adamw(reference)
    train(model, optimizer, 1)
    with pytest.raises(error, match=message):
        attach(model, optimizer, **{"dtype": torch.bfloat16} | options)
    train(model, optimizer, range(1, 2))
    train(reference, plain, 2)
    assert type(model[0].weight) is nn.Parameter
    assert_equal(model.state_dict(), reference.state_dict())


def test_the_cache_comes_from_the_argument_or_the_environment(attach, monkeypatch):
    def cache_of(**options):
        return attach(mlp(), resume=True, **options)._native.cache_bytes

    trainer(attach, mlp())
    assert cache_of() == 1 << 30
    monkeypatch.setenv("PARAMD_CACHE", "3 MiB")
    assert (cache_of(), cache_of(cache_bytes=5)) == (3 << 20, 5)
    monkeypatch.setenv("PARAMD_CACHE", "3 lots")
    with pytest.raises(ValueError, match=r"\$PARAMD_CACHE must be a size.*'3 lots'"):
        cache_of()


def test_joining_a_job_with_steps_needs_resume(attach):
    model, optimizer, job, _ = trainer(attach, mlp())
    train(model, optimizer, 1)
    job.close()
    with pytest.raises(paramd.Error, match="resume"):
        trainer(attach, mlp())
    assert trainer(attach, mlp(), resume=True).job.step == 1


def test_joining_with_another_model_names_the_difference(attach):
    trainer(attach, mlp())
    with pytest.raises(paramd.Error, match=r"0\.weight"):
        trainer(attach, mlp(width=17))


def test_same_objects_can_attach_again_after_closing(attach):
    reference = batch_norm_net()
    model, optimizer, job, _ = trainer(attach, reference, adamw)
    train(model, optimizer, 2)
    with pytest.raises(paramd.Error, match="already attached"):
        attach(model, optimizer, resume=True)
    job.close()
    job = attach(model, optimizer, resume=True)
    train(model, optimizer, range(2, 4))
    train(reference, adamw(reference), 4)
    assert_matches(job, reference)


def share_memory(model):
    model[2].bias.data = model[0].bias.data[4:8]


def share_memory_past_a_view(model):
    model.register_buffer("flat", torch.zeros(12))
    model.register_buffer("front", model.flat[1:3])
    model[2].bias.data = model.flat[8:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (share_memory, r"'0\.bias' and '2\.bias'.*share memory"),
        (share_memory_past_a_view, r"'flat' and '2\.bias'.*share memory"),
        (lambda model: model[2].double(), r"'2\.weight' is float64"),
        (lambda model: model.append(nn.LazyLinear(3)), r"'3\.weight' has no shape"),
        (lambda model: setattr(model[0], "bias", Quantized(torch.ones(16))), "is a Quantized"),
        (lambda model: model.append(nn.DataParallel(mlp())), "DataParallel"),
        (lambda model: model[0].to("meta"), r"0\.weight"),
    ],
)
def test_models_that_cannot_be_held_are_refused(attach, change, message):
    model = mlp()
    change(model)
    with pytest.raises(paramd.Error, match=message):
        attach(model, sgd(model))


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_is_refused_before_and_after_attach(attach):
    wrapped = nn.parallel.DistributedDataParallel(mlp())
    with pytest.raises(paramd.Error, match="DistributedDataParallel"):
        attach(wrapped, sgd(wrapped))
    model, optimizer, _, _ = trainer(attach, mlp())
    with pytest.raises(paramd.Error, match=r"'0\.weight'"):
        train(nn.parallel.DistributedDataParallel(model), optimizer, 1)


def test_parameters_side_by_side_in_one_buffer_are_fine(attach):
    flat = torch.randn(20)
    model = nn.ParameterDict({"a": flat[:16], "b": flat[16:]})
    assert_equal(attach(model, sgd(model)).state_dict(), {"a": flat[:16], "b": flat[16:]})


def test_frozen_tensors_of_any_plain_dtype_go_to_the_shards(attach):
    dtypes = [torch.float64, torch.float16, torch.int64, torch.int8, torch.uint8, torch.bool]
    values = [(torch.rand(3, 5) * 9).to(dtype) for dtype in dtypes]
    model = nn.ParameterList(nn.Parameter(value.clone(), requires_grad=False) for value in values)
    attach(model)
    assert_equal([parameter.clone() for parameter in model], values)


def test_frozen_subclass_stays_local_and_is_never_silently_left_out(attach, tmp_path):
    reference = mlp()
    reference[0].weight = Quantized(reference[0].weight.detach(), requires_grad=False)
    model, optimizer, job, _ = trainer(attach, reference)
    assert type(model[0].weight) is Quantized
    train(model, optimizer, 2)
    train(reference, sgd(reference), 2)
    assert_matches(job, reference)
    with pytest.raises(paramd.Error, match=r"lack '0\.weight'"):
        job.export(tmp_path)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(torch.randn(3, 5, 7))

    def forward(self, x, expert):
        return x @ self.packed[expert]


def test_packed_experts_load_from_a_file(attach, tmp_path):
    reference = Experts()
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "experts.safetensors")
    with torch.device("meta"):
        model = Experts()
    attach(model, sgd(model), weights=tmp_path / "experts.safetensors")
    x = torch.randn(2, 5)
    assert_equal(model(x, 1), reference(x, 1))


@pytest.mark.parametrize("initial", [0, 0.5])
def test_adagrad_starts_on_a_meta_model(attach, tmp_path, initial):
    reference = mlp()
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "mlp.safetensors")
    (tmp_path / "._mlp.safetensors").write_text("Left by macOS.")
    with torch.device("meta"):
        model = mlp()
    options = {"initial_accumulator_value": initial, "eps": 0.01}
    optimizer = torch.optim.Adagrad(model.parameters(), **options)
    job = attach(model, optimizer, weights=tmp_path)
    train(model, optimizer, 3)
    train(reference, torch.optim.Adagrad(reference.parameters(), **options), 3)
    assert_matches(job, reference)


def test_a_model_of_many_split_tensors_stays_within_the_limit_on_mappings(attach):
    count, shards = 2100, 8
    model = nn.ParameterList(
        nn.Parameter(torch.full((2**18,), index % 251, dtype=torch.uint8), requires_grad=False)
        for index in range(count)
    )
    with paramd.LocalCluster(shards) as cluster:
        job = attach(model, address=cluster.address, transport="shm")
        assert [int(each[-1]) for each in model] == [index % 251 for index in range(count)]
        assert job.traffic["mapped_reads"] == 16_384 // shards
        job.close()


def test_sharded_files_fill_a_meta_model_and_its_buffers(attach, tmp_path):
    reference = batch_norm_net()
    train(reference, sgd(reference), 1)
    weight_map = {key: f"part-{key[0]}.safetensors" for key in reference.state_dict()}
    for file in set(weight_map.values()):
        part = {key: value for key, value in reference.state_dict().items() if key[0] in file}
        safetensors.torch.save_file(part, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with torch.device("meta"):
        model = batch_norm_net()
    optimizer = sgd(model)
    job = attach(model, optimizer, weights=tmp_path)
    assert_equal(loss_of(model.eval(), batch(0)), loss_of(reference.eval(), batch(0)))
    train(model.train(), optimizer, 1)
    train(reference.train(), sgd(reference), 1)
    assert_matches(job, reference)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("2.bias"), r"no tensor '2\.bias'"),
        (lambda state: state.update({"2.bias": torch.ones(5)}), r"'2\.bias'.*\(5,\).*\(4,\)"),
    ],
)
def test_wrong_weights_file_names_the_key(attach, tmp_path, damage, message):
    state = mlp().state_dict()
    damage(state)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(paramd.Error, match=message):
        attach(mlp(), weights=tmp_path)


def test_damaged_weights_file_is_named(attach, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"not a header")
    with pytest.raises(paramd.Error, match=r"model\.safetensors"):
        attach(mlp(), weights=tmp_path)


def test_meta_model_joins_an_existing_job(attach):
    reference = batch_norm_net()
    trainer(attach, reference)
    with torch.device("meta"):
        model = batch_norm_net()
    attach(model)
    assert_equal(loss_of(model, batch(0)), loss_of(reference, batch(0)))


@pytest.mark.parametrize("persistent", [False, True])
def test_meta_buffer_that_nothing_can_fill_is_refused(attach, persistent):
    model = mlp()
    model.register_buffer("inv_freq", torch.ones(4, device="meta"), persistent=persistent)
    with pytest.raises(paramd.Error, match="'inv_freq' is on the meta device"):
        attach(model)
