"""hotloop's kernels as a PyTorch module, and the modules of `to_torch` that PyTorch lacks."""

from hotloop import _extras

_extras.require_extra("torch")

from hotloop._exchange.torch_layers import Normalize, QuatNorm, Residual  # noqa: E402
from hotloop._exchange.torch_traced import Traced  # noqa: E402
from hotloop.torch._module import Module  # noqa: E402

__all__ = ["Module", "Normalize", "QuatNorm", "Residual", "Traced"]
