"""Random tensors for traced functions. Each is drawn anew at every step, on the device.

They follow from the model's seed, the same on every device. The first size of a shape may be the
batch's, `x.shape[0]`.
"""

from hotloop._random import bernoulli_like, normal, normal_like, uniform, uniform_like

__all__ = ["bernoulli_like", "normal", "normal_like", "uniform", "uniform_like"]
