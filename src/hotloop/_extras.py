"""The libraries that only some features need."""

import importlib.util

from hotloop._errors import MissingExtraError

_MODULES = {"dask": "distributed"}  # where it is not the extra's own name
_PACKAGES = {
    "dask": '"dask[distributed]"',  # cmd.exe knows no single quotes
    "onnx": "onnx",
    "pandas": "pandas",
    "sklearn": "scikit-learn",
    "torch": "torch",
}


def require_extra(extra: str) -> None:
    if importlib.util.find_spec(_MODULES.get(extra, extra)) is None:
        raise MissingExtraError(
            f"this needs {extra}, which is not installed: {how_to_install(extra)}"
        )


def how_to_install(extra: str) -> str:
    """Never by hotloop's name alone, which on PyPI is not ours."""
    if extra in _PACKAGES:
        return f"pip install {_PACKAGES[extra]}"
    # A GPU extra is several packages, whose versions must fit each other.
    return (
        f'pip install ".[{extra}]", with hotloop\'s folder or wheel for the dot; '
        f'or pip install "hotloop[{extra}] @ git+URL"'
    )
