"""Networks that between them reach every kernel of the layers that group, resize or transpose."""

import numpy as np
from cases import Case
from image_cases import output_shape

from hotloop import losses, nn, optim

ROWS = 11
# By name: an input's shape, the layers, and the loss.
NETWORKS = {
    "depthwise": (
        (20, 9, 14),
        [
            *(nn.Conv2d(20, 3, padding=1, groups=20), nn.BatchNorm(), nn.SiLU()),
            *(nn.Conv2d(20, (3, 5), stride=2, padding=(1, 2), groups=20, bias=False), nn.Tanh()),
            *(nn.Conv2d(40, 2, padding="same", dilation=2, groups=20), nn.GlobalMaxPool2d()),
        ],
        losses.CrossEntropy(),
    ),
    "narrow groups": (
        (12, 8, 11),
        [
            *(nn.Conv2d(12, 3, padding=1, groups=3), nn.Tanh()),
            *(nn.Conv2d(12, (1, 3), stride=(1, 3), padding=(0, 2), groups=6), nn.Tanh()),
            *(nn.Conv2d(38, 3, groups=2), nn.Tanh(), nn.Conv2d(6, 1, groups=2)),
        ],
        losses.CrossEntropy(label_smoothing=0.1, class_weights=[1, 0, 2, 0.5, 3, 1]),
    ),
    "wide groups": (
        (32, 7, 10),
        [
            *(nn.Conv2d(64, 3, padding=1, groups=2, bias=False), nn.BatchNorm(), nn.Tanh()),
            *(nn.Conv2d(96, 3, stride=2, padding=1, groups=4), nn.Tanh()),
            nn.ConvTranspose2d(48, 2, stride=2, groups=6),
            nn.Conv2d(48, (1, 3), padding="same", groups=6),
        ],
        losses.MSE(),
    ),
    "transposed": (
        (3, 4, 5),
        [
            nn.ConvTranspose2d(10, 3, stride=(2, 3), padding=1, output_padding=(1, 2)),
            *(nn.BatchNorm(), nn.Tanh()),
            nn.ConvTranspose2d(10, 2, padding=(0, 2), output_padding=1, dilation=2, groups=10),
            nn.ConvTranspose2d(3, (4, 1), stride=2, padding=(1, 0), bias=False),
        ],
        losses.CrossEntropy(),
    ),
    "upsampled": (
        (5, 3, 4),
        [
            *(nn.Upsample((2, 1), "bilinear", align_corners=True), nn.Conv2d(18, 1), nn.Tanh()),
            *(nn.Upsample((2, 3)), nn.Tanh(), nn.Conv2d(7, 1), nn.Upsample((3, 2), "bilinear")),
        ],
        losses.CrossEntropy(label_smoothing=0.2),
    ),
    "group norms": (
        (6, 9, 8),
        [
            *(nn.GroupNorm(6), nn.Conv2d(36, 3, padding=1), nn.GroupNorm(3), nn.SiLU()),
            *(
                nn.AvgPool2d(3),
                nn.GroupNorm(2, eps=0.1),
                nn.Flatten(),
                nn.Dense(8),
                nn.GroupNorm(1),
            ),
        ],
        losses.MSE(),
    ),
    "large images": (
        (2, 70, 67),
        [nn.Conv2d(4, 1), nn.GroupNorm(2), nn.Tanh(), nn.GlobalMaxPool2d()],
        losses.MSE(),
    ),
    "sequences": (
        (3, 41),
        [
            *(nn.Conv1d(12, 5, stride=2, padding=3), nn.GroupNorm(3), nn.Tanh()),
            *(nn.Conv1d(12, 13, padding="same", dilation=2, groups=12), nn.BatchNorm()),
            nn.Conv1d(4, 2, bias=False),
        ],
        losses.CrossEntropy(class_weights=[1, 2, 3, 4]),
    ),
}


def case(name):
    (shape, layers, loss), seed = NETWORKS[name], list(NETWORKS).index(name)
    generator, outputs = np.random.default_rng(seed), output_shape(layers, shape)
    x, y = (generator.standard_normal((ROWS, *each), np.float32) for each in (shape, outputs))
    if isinstance(loss, losses.CrossEntropy):
        kind = np.uint8 if seed % 2 else np.int64
        y = generator.integers(outputs[0], size=(ROWS, *outputs[1:]), dtype=kind)
    return Case(seed, layers, shape, loss, optim.SGD(0.05, momentum=0.9), x, y)


def model_of(case, device, precision, **options):
    """Its norms' ones and zeros would hide a mix-up of channels."""
    model, generator = case.model(device, precision, **options), np.random.default_rng(0)
    vectors = {name: values for name, values in model.weights().items() if values.ndim == 1}
    noise = {name: generator.integers(-16, 17, len(each)) / 64 for name, each in vectors.items()}
    model.set_weights({name: np.float32(vectors[name] + noise[name]) for name in vectors})
    return model
