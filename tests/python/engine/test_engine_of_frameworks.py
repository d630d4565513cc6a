from pathlib import Path

import pytest

import launching


@pytest.mark.slow
def test_a_trainer_and_an_accelerator_show_an_engine(tmp_path):
    script = Path(launching.__file__).with_name("engine_of_frameworks.py")
    launching.paramd_run(tmp_path, script)
    assert (tmp_path / "of-loop" / "latest").read_text() == "global_step2"
