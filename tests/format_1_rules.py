"""Stored work of format version 1 whose data today's rules would read or split in another way.

`python tests/format_1_rules.py FOLDER` wrote tests/format_1/rules, run with that release.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from stored_cases import interrupted_after, numbers
from support import joined

import hotloop as hl

NAMES = "T,t,zip,version,unit,town,region,rate,born,far,shop,y"


def table(rows):
    def line(n):
        cells = [
            *(280 + n * 7 % 41, n % 8 + 0.5, ["02116", "00501", "10001"][n % 3]),
            *(["1.2.10", "1.10.12", "2.1.11"][n % 3], ["Mb", "MB", "kB", "kB"][n % 4]),
            ["Zu\N{COMBINING DIAERESIS}rich", "Zürich", "Bern"][n // 2 % 3],
            *(["NA", "EU", "APAC"][n % 3], f"{n % 20 + 5}%", f"{n % 16 + 13}/01/{50 + n % 40}"),
            *(9999999 if n == 5 else n % 11, ["007", "7", "x"][n % 3], ["01", "001", "10"][n % 3]),
        ]
        return ",".join(map(str, cells))

    return "\n".join([NAMES, *map(line, rows)]) + "\n"


def inputs(path, folder):
    (new := folder / "new.csv").write_text(table(range(3, 9)).replace(",8%", ",9000%"), "utf-8")
    pipeline = hl.load(path, "reference")
    return {"inputs": pipeline.encode(new), "loss": pipeline.evaluate(new)["loss"]}


def run(kind, path, folder, resume):
    """On copies and an outlier, and for arrays with a test part."""
    x = np.tile(numbers(15, 3), (2, 1))
    x[3, 0] = 9999999
    if kind == "arrays":
        parts = {"x_train": x, "y_train": x[:, 1], "x_test": x[:4], "y_test": x[:4, 2]}
        np.savez(data := folder / "d.npz", **parts)
    else:
        data = {"a": x[:, 0], "b": x[:, 1], "y": x[:, 2]}
    options = {"model": "mlp:3", "epochs": 5, "lr": 0.3, "batch_size": 6, "precision": "float64"}
    pipeline = hl.train(data, checkpoint=path, resume=resume, device="cpu", **options)
    return {"val_loss": pipeline.history.val_loss, "weights": joined(pipeline.model.weights())}


def write_all(folder, scratch):
    folder.mkdir()
    (path := scratch / "t.csv").write_text(table(range(48)), "utf-8")
    hl.train(path, model="mlp:3", epochs=2, validation=0, device="cpu").save(folder / "columns")
    answers = {"columns": inputs(folder / "columns", scratch)}
    for kind in ("arrays", "table"):
        with interrupted_after(7):
            run(kind, folder / kind, scratch, resume=False)
        answers[kind] = run(kind, None, scratch, resume=False)
    (folder / "answers.json").write_text(json.dumps(answers, default=np.ndarray.tolist) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        write_all(Path(sys.argv[1]), Path(scratch))
