"""A long table with a known recipe: smooth terms, steps, products, categories and noise."""

from typing import Any

import numpy as np

COLUMNS = 50


def generated_table(rows: int) -> Any:
    """Twenty of its inputs matter, and two of those are text."""
    import pandas as pd

    generator = np.random.default_rng(0)
    z = generator.standard_normal((COLUMNS - 3, rows), np.float32)
    shop, colour = generator.integers(500, size=rows), generator.integers(6, size=rows)
    y = np.sin(2 * z[0]) + z[1] * z[2] + (z[3] > 0.5) * (z[4] < 0) * 2 + np.abs(z[5]) * (colour % 2)
    y += np.floor(z[6]) / 2 + np.maximum(z[7], z[8]) + np.tanh(z[9:18].sum(axis=0) / 2)
    y += np.sin(shop) + generator.standard_normal(rows)
    z[1::4], z[3::8] = np.exp(z[1::4]), np.maximum(z[3::8], 0)  # skewed, and half zeros
    columns = {f"x{place}": values.astype(float).round(4) for place, values in enumerate(z)}
    texts = {"shop": np.char.add("s", shop.astype(str)), "colour": np.array(list("rgbcmy"))[colour]}
    return pd.DataFrame(columns | texts | {"y": y.round(4)})
