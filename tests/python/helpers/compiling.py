"""A backend that counts its graphs, and a record of what a trainer fetches and sends."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from paramd._model.weights import Weights


class Backend:
    def __init__(self, name="aot_eager"):
        self._compile = torch._dynamo.lookup_backend(name)
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph.print_readable(print_output=False))
        return self._compile(graph, inputs)

    def count(self, text):
        return sum(text in graph for graph in self.graphs)


def graph_breaks():
    return list(torch._dynamo.utils.counters["graph_break"])


class Traffic:
    def __init__(self, monkeypatch):
        self.events = []  # Each is "fetch" or "send", and a parameter's name.
        self.most_alive = 0
        self._storages = []
        fetch, scatter = Weights.fetch, Weights.scatter

        def fetching(weights, index):
            values = fetch(weights, index)
            self.events.append(("fetch", weights.parameters[index]._source.name))
            self._storages.append(StorageWeakRef(values.untyped_storage()))
            self.most_alive = max(self.most_alive, self.alive())
            return values

        def sending(weights, index, gradient):
            self.events.append(("send", weights.parameters[index]._source.name))
            scatter(weights, index, gradient)

        monkeypatch.setattr(Weights, "fetch", fetching)
        monkeypatch.setattr(Weights, "scatter", sending)

    def alive(self):
        self._storages = [each for each in self._storages if not each.expired()]
        return len(self._storages)
