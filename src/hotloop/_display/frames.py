"""pandas DataFrames, for the users who have pandas."""

from typing import Any

from hotloop._extras import require_extra


def data_frame(data: Any, **options: Any) -> Any:
    """`pandas.DataFrame(data, **options)`"""
    require_extra("pandas")
    import pandas

    return pandas.DataFrame(data, **options)
