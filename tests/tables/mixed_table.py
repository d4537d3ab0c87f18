"""A table with every kind of column code, and pipelines for it."""

import datetime
from dataclasses import replace

import numpy as np
from table_cases import trained

import hotloop as hl
from hotloop import nn
from hotloop._pipeline.pipeline import Pipeline

TOWNS = ["Ayr", "New Ross", "Örebro", "Gießen", "Ростов-на-Дону", "Βόλος", "İzmir", "St  Ives"]
MISSING = [-999, "unknown", "1900-01-01"]
START = datetime.datetime(2020, 1, 1)


def mixed_table(rows=120):
    generator = np.random.default_rng(0)

    def drawn(*values):
        return [values[place] for place in generator.permutation(rows) % len(values)]

    def spans(most):
        return [datetime.timedelta(seconds=int(n)) for n in generator.integers(most, size=rows)]

    return {
        "area": drawn(None, -999, *generator.uniform(30, 200, 30).round(2).tolist()),
        "income": drawn(9e6, -4e5, *generator.normal(size=38).tolist()),
        "rooms": drawn(11, 12, 13, 14, 15),
        "rate": drawn(*(f"{n}.5%" for n in range(20))),
        "town": drawn(*TOWNS, None, "unknown"),
        "state": drawn("CO", "Co", "None", "NA", "0-5 m"),
        "grade": drawn("a", "A", "b"),
        "store_id": drawn(-1, 0, 7, 12, None),
        "zip": drawn("02116", "00501", "10001"),
        "size": drawn("1.5", "2", "1.10", "large"),
        "is_new": drawn(True, False),
        "built": drawn(None, "1900-01-01", *((START - span).date() for span in spans(2 * 10**9))),
        "seen": [START + span for span in spans(10**8)],
        "paid": [(START + span).replace(tzinfo=datetime.UTC) for span in spans(10**8)],
        "opens": drawn(None, *((START + span).time() for span in spans(86_400))),
        "took": spans(10**6),
        "price": generator.normal(size=rows).tolist(),
    }


def mixed_pipeline():
    return trained(mixed_table(), "price", missing=MISSING, categorical="size", epochs=1)


class _WithEmbedding(nn.Layer):
    def __init__(self, place, count):
        self.place, self.embedding, self.dense = place, nn.Embedding(count, 4), nn.Dense(4)
        self.last = nn.Dense(1)

    def forward(self, x):
        others = x * (np.arange(x.shape[1]) != self.place)
        return self.last(np.tanh(self.dense(others) + self.embedding(x[:, self.place])))


def with_embedding(pipeline, name="town", more=()):
    """With `more` categories and an input of padding, around a model that is not trained."""

    def embedded(code):
        categories = (*code.categories, *more)
        return replace(code, categories=categories, shares=(0,) * len(categories), is_embedded=True)

    codes = tuple(embedded(code) if code.name == name else code for code in pipeline._table.columns)
    table = replace(pipeline._table, columns=codes, width=sum(code.width for code in codes) + 1)
    code, place = next(each for each in table.starts if each[0].name == name)
    network = _WithEmbedding(place, len(code.categories) + 1)
    model = hl.Model(network, table.width, loss="mse", device="reference")
    return Pipeline._of(pipeline._encoder, model, table)
