"""Things that loops do to gradients, weights and optimizers, to run both plainly and attached."""

import copy
import dataclasses
import functools
import math
import random

import torch
from torch import nn

import paramd
from support import ADAM_EPS, batch, in_threads, loss_of


def net():
    """One weight is split across shards, and one layer starts frozen."""
    model = nn.Sequential(
        nn.Linear(8, 300),
        nn.Tanh(),
        nn.Linear(300, 901),
        nn.Tanh(),
        nn.Linear(901, 12),
        nn.Tanh(),
        nn.Linear(12, 4),
    )
    model[4].requires_grad_(False)
    return model


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


# Between backward and the step. What a habit returns is compared too.


def clip_norm(model, order=2.0, **options):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.02, order, **options)


def clip_a_subset(model):
    return nn.utils.clip_grad_norm_(model[2].parameters(), 0.01)


def clip_value(model, **options):
    nn.utils.clip_grad_value_(model.parameters(), 0.001, **options)


def log_norms(model):
    return [each.data.flatten().norm() for each in gradients(model)]


def scale(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad /= 3


def read_values(model):
    return [each.abs().mean() for each in gradients(model)] + [model[6].weight.grad.tolist()]


def mask_rows(model):
    model[2].weight.grad[::2] = 0


def centre(model):
    for parameter in model.parameters():
        if parameter.grad is not None and parameter.dim() > 1:
            parameter.grad = parameter.grad - parameter.grad.mean(1, keepdim=True)


def add_decay(model):
    model[0].weight.grad.data.add_(model[0].weight.data, alpha=0.01)


def cancel_a_layer(model):
    model[0].bias.grad = None


def zero_a_layer(model):
    model[6].bias.grad.zero_()


def keep_and_put_back(model):
    kept = gradients(model)
    owners = [each for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    for parameter, gradient in zip(owners, kept, strict=True):
        parameter.grad = 2 * gradient


NEED_NO_TRAFFIC = {
    "clip_norm": clip_norm,
    "clip_norm_foreach": functools.partial(clip_norm, foreach=True),
    "clip_1_norm": functools.partial(clip_norm, order=1),
    "clip_3_norm": functools.partial(clip_norm, order=3),
    "clip_max_norm": functools.partial(clip_norm, order=math.inf),
    "clip_value_foreach": functools.partial(clip_value, foreach=True),
    **{x.__name__: x for x in (clip_a_subset, clip_value, log_norms, scale, cancel_a_layer)},
}
ON_GRADIENTS = NEED_NO_TRAFFIC | {
    each.__name__: each
    for each in (read_values, mask_rows, centre, add_decay, zero_a_layer, keep_and_put_back)
}


# Anywhere in the loop.


@torch.no_grad()
def clamp(model):
    for parameter in model.parameters():
        parameter.clamp_(-0.05, 0.05)


@torch.no_grad()
def renormalise_rows(model):
    model[2].weight[:5].div_(model[2].weight[:5].norm(dim=1, keepdim=True))


def reinitialise(model):
    nn.init.normal_(model[6].weight, std=0.1, generator=torch.Generator().manual_seed(1))


def shrink_by_assigning(model):
    model[0].weight.data = model[0].weight.data * 0.9


def shrink_the_frozen_layer(model):
    model[4].weight.data *= 0.9


@torch.no_grad()
def evaluate_other_weights(model):
    kept = [each.data for each in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data / 2
    loss = loss_of(model, batch(99))
    for parameter, values in zip(model.parameters(), kept, strict=True):
        parameter.data = values
    return loss


ON_WEIGHTS = {
    each.__name__: each
    for each in (
        clamp,
        renormalise_rows,
        reinitialise,
        shrink_by_assigning,
        shrink_the_frozen_layer,
        evaluate_other_weights,
    )
}


class Coupled(torch.optim.Optimizer):
    """Its step depends on all tensors, on its groups and attributes, and on who a parameter is."""

    def __init__(self, parameters):
        parameters = list(parameters)
        super().__init__(parameters, {"lr": 0.05, "distance": 1.0})
        self.numbers = {each: 1 + place % 2 for place, each in enumerate(parameters)}
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            used = [each for each in group["params"] if each.grad is not None]
            group["distance"] += sum(float(each.grad.square().sum()) for each in used)
            for parameter in used:
                past = self.state[parameter].setdefault("past", [])
                past.append(parameter.grad.clone())
                rate = group["lr"] * self.numbers[parameter] / group["distance"] / self.calls
                parameter.data.sub_(sum(past), alpha=rate)


def _matrices(model, wanted=True):
    return [each for each in model.parameters() if (each.dim() == 2) == wanted]


OPTIMIZERS = {
    "sgd": lambda model: [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)],
    "adamw": lambda model: [torch.optim.AdamW(model.parameters(), 0.01, eps=ADAM_EPS)],
    "rmsprop": lambda model: [torch.optim.RMSprop(model.parameters(), 0.01, eps=ADAM_EPS)],
    "coupled": lambda model: [Coupled(model.parameters())],
    "two kinds": lambda model: [
        torch.optim.Adam(_matrices(model), 0.01, eps=ADAM_EPS, amsgrad=True),
        torch.optim.SGD(_matrices(model, wanted=False), 0.1),
    ],
}


def nothing(model):
    pass


def thaw(model):
    model[4].requires_grad_(True)


@dataclasses.dataclass
class Step:
    before: object = nothing
    # What follows each backward pass.
    passes: list = dataclasses.field(default_factory=lambda: [[]])


def random_steps(seed, count):
    draw = random.Random(seed)
    anywhere = [*ON_WEIGHTS.values()]
    harmless = [x for x in ON_GRADIENTS.values() if x not in (cancel_a_layer, zero_a_layer)]

    def after_backward():
        habits = draw.sample(harmless + anywhere, draw.randint(0, 3))
        return habits + draw.choice([[], [], [cancel_a_layer], [zero_a_layer]])

    return [
        Step(
            draw.choice([nothing, thaw, *anywhere]),
            [after_backward() for _ in range(draw.randint(1, 2))],
        )
        for _ in range(count)
    ]


def take_step(model, optimizers, step, number, rank=0, ranks=1):
    """Returns what the habits have seen."""
    seen = [step.before(model)]
    for place, habits in enumerate(step.passes):
        loss_of(model, batch(10 * number + place, rank, ranks).to(model[0].bias.device)).backward()
        seen += [habit(model) for habit in habits]
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return [each for each in seen if each is not None]


def run(model, optimizers, steps, rank=0, ranks=1):
    return [take_step(model, optimizers, x, n, rank, ranks) for n, x in enumerate(steps)]


def assert_near(actual, expected):
    """Sums over ranks and micro-batches round otherwise than one backward pass does."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6, check_device=False)


def states_of(optimizers):
    return [each.state_dict()["state"] for each in optimizers]


def attach_team(attach, reference, make_optimizers, ranks=1, **options):
    team = []
    for rank in range(ranks):
        model = copy.deepcopy(reference)
        optimizers = make_optimizers(model)
        job = attach(model, optimizers, rank=rank, world_size=ranks, **options)
        team.append((model, optimizers, job, rank))
    return team


def check_against_plain(
    attach, steps, make_optimizers=OPTIMIZERS["sgd"], ranks=1, on="cpu", **options
):
    """Returns rank 0's job, once all that the loop has seen and made is the plain loop's."""
    reference = net().to(on)
    team = attach_team(attach, reference, make_optimizers, ranks, **options)
    seen = in_threads(lambda own: run(own[0], own[1], steps, own[3], ranks), team)
    optimizers = make_optimizers(reference)
    assert_near(seen, [run(reference, optimizers, steps)] * ranks)
    job: paramd.Job = team[0][2]
    assert job.step == len(steps)
    assert_near(job.state_dict(), reference.state_dict())
    assert_near(states_of(team[0][1]), states_of(optimizers))
    return job
