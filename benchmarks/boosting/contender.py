"""One library's whole job on one table: `LIBRARY FOLDER TARGET TASK DEVICE`.

It trains on the folder's train.csv, predicts its test.csv, and saves that with its measurements.
"""

import pickle
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SINGLE_ROWS = 200
# The predictions for a file, their intervals if it has any, and what predicts a DataFrame.
Answers = tuple[Any, Any, Callable[[Any], Any]]


def _hotloop(folder: Path, target: str, task: str, device: str) -> Callable[[], Answers]:
    import hotloop as hl

    def job() -> Answers:
        pipeline = hl.train(folder / "train.csv", target, task=task, device=device)
        if task == "regression":
            test = folder / "test.csv"
            return pipeline.predict(test), pipeline.predict_interval(test), pipeline.predict
        order = sorted(range(len(classes := pipeline.classes or [])), key=lambda n: str(classes[n]))
        return pipeline.predict_proba(folder / "test.csv")[:, order], None, pipeline.predict

    return job


def _boosted(library: str, folder: Path, target: str, task: str) -> Callable[[], Answers]:
    import importlib

    import pandas as pd

    module = importlib.import_module(library)
    prefix = "CatBoost" if library == "catboost" else "LGBM"
    kind = getattr(module, prefix + ("Regressor" if task == "regression" else "Classifier"))

    def job() -> Answers:
        x = read(folder / "train.csv")
        y = x.pop(target) if task == "regression" else x.pop(target).astype(str)
        x = x.dropna(axis=1, how="all")
        texts = [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]
        types = {name: x[name].astype("category").dtype for name in texts}

        def prepared(frame: Any) -> Any:
            frame = frame[x.columns]
            if library == "catboost":
                return frame.fillna(dict.fromkeys(texts, "?"))
            return frame.astype(types).set_axis(range(frame.shape[1]), axis=1)

        own = {"cat_features": texts, "allow_writing_files": False} if library == "catboost" else {}
        model = kind(verbose=0 if own else -1, **own).fit(prepared(x), y)
        answer = model.predict if task == "regression" else model.predict_proba
        return (
            answer(prepared(read(folder / "test.csv", dict.fromkeys(texts, str)))),
            None,
            lambda row: answer(prepared(row)),
        )

    return job


def read(path: Path, types: Any = None) -> Any:
    import pandas as pd

    return pd.read_csv(path, keep_default_na=False, na_values=[""], dtype=types)


def main(library: str, place: str, target: str, task: str, device: str) -> None:
    warnings.simplefilter("ignore")
    folder = Path(place)
    if library == "hotloop":
        job = _hotloop(folder, target, task, device)
    else:
        job = _boosted(library, folder, target, task)
    began = time.process_time()
    predictions, intervals, predict = job()
    cpu_seconds, ended = time.process_time() - began, time.time()
    with Path("/proc/self/status").open() as status:
        peak = 1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1])
    types = read(folder / "train.csv").dtypes
    texts = [name for name, kind in types.items() if kind.kind == "O"]
    test, row_seconds = read(folder / "test.csv", dict.fromkeys(texts, str)), []
    for row in (test.iloc[[n]] for n in range(min(_SINGLE_ROWS, len(test)))):
        began = time.perf_counter()
        predict(row)
        row_seconds.append(time.perf_counter() - began)
    figures = cpu_seconds, ended, peak, sorted(row_seconds)[len(row_seconds) // 2]
    (folder / "answers.pickle").write_bytes(pickle.dumps((predictions, intervals, *figures)))


if __name__ == "__main__":
    main(*sys.argv[1:])
