"""What the commands point out on standard error, beside their results."""

from dataclasses import replace

import pytest
from table_cases import as_text, houses, write

from hotloop._cli import app
from hotloop._model import model_file

TRAIN = "train", "a.csv", "--model", "mlp:4", "--epochs", "1", "--device", "reference"


@pytest.fixture
def hotloop(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, beside a.csv, and gives what it printed."""
    monkeypatch.chdir(write(tmp_path, "a.csv", as_text(houses())).parent)

    def run(*arguments):
        assert not app(list(arguments), standalone_mode=False)
        return capsys.readouterr()

    return run


def test_a_table_with_dates_is_pointed_to_time(hotloop):
    assert hotloop(*TRAIN).err.count("--time COLUMN") == 1
    others = {"--time": "built", "--ignore": "built", "--group": "rooms", "--validation": "a.csv"}
    for flag, value in others.items():
        assert "--time" not in hotloop(*TRAIN, flag, value).err


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_the_file_of_an_unfinished_run_is_named_as_one(command, hotloop):
    hotloop(*TRAIN, "--out", "m")
    contents, arguments = model_file.read("m"), (command, "m", "a.csv", "--device", "reference")
    finished = hotloop(*arguments)
    assert not finished.err
    for status, steps, remark in [
        ("running", 5, "m holds an unfinished run"),
        ("running", 0, "m holds an unfinished run"),
        ("diverged", 5, "m holds the best epoch of a run that diverged"),
        ("finished", 5, ""),
    ]:
        model_file.write("m", replace(contents, run={"status": status, "steps": steps}))
        out, err = hotloop(*arguments)
        assert out == finished.out and err.startswith(remark) and err.count("\n") == bool(remark)
