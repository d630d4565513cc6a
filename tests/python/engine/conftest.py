import pytest

from paramd._engine import loop


@pytest.fixture
def initialize(start_anew, monkeypatch):
    """deepspeed.initialize in this process, which is the only rank."""
    engines = []
    monkeypatch.setattr(loop, "_trained", type(loop._trained)())

    def initialize(config=(), **arguments):
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, **dict(config)}
        made = loop.initialize(config=config, dist_init_required=False, **arguments)
        engines.append(made[0])
        return made

    yield initialize
    for job in {each._managed.job for each in engines}:
        job.close()
