"""What to write in hotloop for the habits of PyTorch, Keras and scikit-learn.

This is only data for error messages and warnings: no name here is accepted anywhere. The code
between backticks is run by tests/test_mistakes.py.
"""

from collections.abc import Callable, Iterable
from numbers import Integral
from types import NoneType
from typing import Any, TypeVar

_Hint = TypeVar("_Hint")


def _for_each(hints: dict[str, _Hint]) -> dict[str, _Hint]:
    """From keys that list several names."""
    return {name: hint for names, hint in hints.items() for name in names.split()}


# For the checks that know which mistake they have met.
ACTIVATION = "An activation is a layer of its own: `[nn.Dense(64), nn.ReLU()]`"
BATCH_AXIS = (
    "input_shape is one row's shape, without the batch axis: "
    "`hl.Model(layers, input_shape=x.shape[1:])`"
)
CALLBACKS = (
    "For early stopping and checkpoints, write "
    "`model.fit(x, y, epochs=20, batch_size=32, patience=3, checkpoint='run.safetensors')`"
)
CALLED_MODEL = "Write `model.predict(x)`, or before backward `model.forward(x, training=True)`"
CALLED_MODEL_IN_TRACE = (
    "In an objective, the network is the first argument: "
    "`model.minimize(lambda net, p: net(p) ** 2, x, epochs=5, batch_size=32)`. Another model "
    "cannot be a layer or run inside one: pass its predictions as data, or copy its weights"
)
CHANNELS_LAST = (
    "Images are (channels, height, width), and this shape seems to have its channels last: "
    "write `x = images.transpose(0, 3, 1, 2)`, and give the model `x.shape[1:]` as input_shape"
)
CLASS_LABELS = "For class labels, write `hl.Model(layers, (4,), loss='cross_entropy')`"
CLASS_WEIGHTS = (
    "The loss takes a weight for each class, in order: "
    "`losses.CrossEntropy(class_weights=[1, 5, 1])`"
)
EXAMPLE_INPUTS = "For an example batch, write `hl.from_torch(net, input_shape=x.shape[1:])`"
FROM_TORCH = "To convert a PyTorch network, write `hl.from_torch(net, input_shape=(4,))`"
HISTORY = (
    "Its lists are attributes: `history.loss`, `history.val_loss`, and by name in `history.terms` "
    "and `history.metrics`. For a DataFrame, write `history.to_frame()`"
)
OPEN_FILE = "Pass a pipeline the file's path, and a model an array"
ITERATOR = (
    "Collect it first, in the order that you want: `np.stack(list(iter(x)))`, "
    "or for a pipeline's files `sorted(Path('photos').glob('*.jpg'))`"
)
METRICS = (
    "A classifier reports its accuracy anyway. For others, write "
    "`hl.Model(layers, (4,), metrics={'error': lambda output, y: abs(output - y)})`"
)
NO_PARAMETERS = (
    "An optimizer takes no parameters, and goes to the model: "
    "`hl.Model(layers, (4,), optimizer=optim.Adam(lr=1e-3))`"
)
OPTIMIZER = "Write `hl.Model(layers, (4,), optimizer=optim.Adam(lr=1e-3))`"
ONLY_INPUT = "Pass only the input, by position, as in layer(x). The model sets the training mode"
OWN_CLASSES = (
    "Use predict. If that gives the logits of several classes, their probabilities are "
    "`nn.softmax(model.predict(x))`"
)
PARAMETER_VALUES = "The model has its values, under the attribute's name in `model.weights()`"
PART_OF_NETWORK = (
    "Make it an attribute of an nn.Module, in __init__, and build the model from that: "
    "`hl.Model(Net(), input_shape=(4,))`"
)
SEVERAL_INPUTS = "Several inputs take a list with a shape for each: `input_shape=[(8,), (3,)]`"
SHAPE_FIRST = "The shape comes first: `lambda x: x + hl.random.uniform(x.shape, low=-1, high=1)`"
SCHEDULE = "A schedule is an optimizer's lr: `optim.Adam(lr=optim.Cosine(1e-3))`"
TEXT_LABELS = (
    "Number the classes by `names, y = np.unique(y, return_inverse=True)`, "
    "or use hl.train, which keeps their names"
)
TORCH_MODULE = "Write `hotloop.torch.Module(hl.Model(layers, input_shape=(4,)))`"
TRANSPOSED_WEIGHT = "A Dense layer's weight is (units, features), so for Keras' pass `kernel.T`"
UNPACK_LAYERS = "Sequential takes its layers one by one: `nn.Sequential(*layers)`"
VALIDATION_SPLIT = (
    "Hold rows out yourself: "
    "`model.fit(x[:80], y[:80], epochs=5, batch_size=32, validation=(x[80:], y[80:]))`"
)
FIT = "Write `model.fit(x, y, epochs=5, batch_size=32)`"

# For the habits of torch.autograd.grad, which takes and returns tuples.
GRAD_OF_EACH = "Call it once for each: `hl.grad(y, x)`"
GRAD_TUPLE = (
    "hl.grad returns the gradient itself, and no tuple as torch.autograd.grad does: drop the [0], "
    "or the comma that unpacks it"
)
GRAD_ROW = "If one row is really meant, slice it, as by [:1]"

# For warnings, about what is valid but means something else than in those libraries.
BINARY_LOGITS = (
    "For one yes-or-no output, write `hl.Model([nn.Dense(1)], (4,), loss='binary_cross_entropy')`"
)
CLASS_LOGITS = "End with a Dense layer: `hl.Model([nn.Dense(3)], (4,), loss='cross_entropy')`"
KERNEL_SIZE = "The input's channels are inferred, so for 32 filters of 3x3 write `nn.Conv2d(32, 3)`"
LOSS_ORDER = "The network's output comes first: `lambda output, y: (output - y) ** 2`"
MOMENTUM = "It is the new batch's share, so for Keras' 0.99 write `nn.BatchNorm(momentum=0.01)`"
PROGRESS = (
    "It is called with the run's progress, from 0 to 1, so over 30 epochs write "
    "`optim.SGD(lr=lambda progress: 0.1 * 0.95 ** int(30 * progress))`"
)
SWEEP_AFRESH = (
    'To start afresh, add "seed": [0] to grid, or sweep `model.reset()`. To go on from them '
    "without this warning, pass pretrained=True"
)
SAVED_FORMAT = (
    "Write `model.save('model.safetensors')`, "
    "or for other runtimes `model.export_onnx('model.onnx')`"
)

_COMPILE = (
    "The loss and the optimizer are Model's arguments: "
    "`hl.Model(layers, (4,), loss='cross_entropy', optimizer=optim.Adam())`"
)
_DEVICE = (
    "A model takes a GPU if there is one. To choose, write `hl.Model(layers, (4,), device='cpu')`"
)
_FREEZE = "Freeze weights by their names: `model.freeze('0.*')`"
_INFERRED = "Input sizes are inferred"
_MODES = (
    "There is no mode to set: `model.predict(x)` and `model.evaluate(x, y)` run in evaluation "
    "mode, and `model.fit(x, y, epochs=5, batch_size=32)` trains"
)
_NEEDS_MODEL = (
    "A module only describes a network. The weights, the device and the training belong to "
    "`model = hl.Model(nn.Sequential(*layers), input_shape=(4,))`"
)
_SEED = "The seed is the model's: `hl.Model(layers, (4,), seed=1)`"
_STEP = (
    "One step is `model.train_step(x, y)`, or in parts "
    "`model.forward(x, training=True); model.backward(y); model.update()`. "
    "Each overwrites the gradients"
)
_WEIGHT_DECAY = "A penalty on the weights is the optimizer's: `optim.AdamW(weight_decay=0.01)`"

# By the name of another library's loss.
LOSSES = _for_each(
    {
        "CrossEntropyLoss NLLLoss cross_entropy nll_loss CategoricalCrossentropy "
        "SparseCategoricalCrossentropy": "Write `hl.Model(layers, (4,), loss='cross_entropy')`",
        "BCELoss BCEWithLogitsLoss binary_cross_entropy binary_cross_entropy_with_logits "
        "BinaryCrossentropy": "Write `hl.Model(layers, (4,), loss='binary_cross_entropy')`",
        "MSELoss mse_loss MeanSquaredError": "Write `hl.Model(layers, (4,), loss='mse')`",
        "L1Loss l1_loss MeanAbsoluteError": "Write `hl.Model(layers, (4,), loss='mae')`",
        "HuberLoss SmoothL1Loss huber_loss": "Write `hl.Model(layers, (4,), loss='huber')`",
    }
)
_LOSS_CLASSES = {name: hint for name, hint in LOSSES.items() if name[0].isupper()}
OWN_LOSS = "Write it in NumPy: `hl.Model(layers, (4,), loss=lambda output, y: abs(output - y))`"

# Attributes that a model refuses, since assigning one would change nothing.
SETTINGS = _for_each(
    {
        "learning_rate": "Write `model.lr = 1e-4`",
        "trainable requires_grad": _FREEZE,
        "training": _MODES,
        "stop_training": "A callback returns True to stop: "
        "`model.fit(x, y, epochs=5, batch_size=32, callbacks=[lambda model, history: True])`",
    }
)
# What is read-only on a layer or an optimizer.
READ_ONLY = SETTINGS | {"lr": SETTINGS["learning_rate"]}

# By a module or a class, and then by a name that it does not have.
ATTRIBUTES = {
    "hotloop": _for_each(
        {
            "Sequential Input layers": "A model takes a list of hotloop.nn's layers: "
            "`hl.Model([nn.Dense(10)], input_shape=(4,))`",
            "manual_seed seed set_seed": _SEED,
            "cuda device": _DEVICE,
            "no_grad inference_mode": _MODES,
            "tensor from_numpy DataLoader utils": f"Data is plain arrays. {FIT}",
            "save": "Write `model.save('model.safetensors')`",
            "load_model": "Write `hl.load('model.safetensors')`",
            "callbacks": CALLBACKS,
            "optimizers": "They are in hotloop.optim: `optim.Adam(lr=1e-3)`",
        }
    ),
    "hotloop.nn": _LOSS_CLASSES
    | _for_each(
        {
            "Linear LazyLinear": f"{_INFERRED}, so for Linear(784, 128) write `nn.Dense(128)`",
            "Conv2D LazyConv2d": "For 32 filters of 3x3, write `nn.Conv2d(32, 3)`",
            "Conv1D LazyConv1d": "For 32 filters of length 3, write `nn.Conv1d(32, 3)`",
            "Conv2DTranspose": "Write `nn.ConvTranspose2d(32, 2, stride=2)`",
            "BatchNorm1d BatchNorm2d BatchNormalization": f"{_INFERRED}: write `nn.BatchNorm()`",
            "LayerNormalization": "Write `nn.LayerNorm()`",
            "MaxPooling2D MaxPool2D": "Write `nn.MaxPool2d(2)`",
            "AveragePooling2D": "Write `nn.AvgPool2d(2)`",
            "AdaptiveAvgPool2d GlobalAveragePooling2D": "For one value a channel, write "
            "`nn.GlobalAvgPool2d()`",
            "AdaptiveMaxPool2d GlobalMaxPooling2D": "For one value a channel, write "
            "`nn.GlobalMaxPool2d()`",
            "UpSampling2D": "Write `nn.Upsample(2)`",
            "Rescaling Normalization": "Write `nn.Normalize(mean=0, std=255)`",
            "Activation": ACTIVATION,
            "Input InputLayer": "The shape is the model's: `hl.Model(layers, input_shape=(4,))`",
            "Lambda Identity Reshape Unflatten": "Any function is a layer: "
            "`[nn.Dense(4), lambda x: x.reshape(-1, 2, 2)]`",
            "Softplus": "A function is a layer too: `[nn.Dense(64), nn.softplus]`",
            "LogSoftmax": f"The loss cross_entropy takes logits. {CLASS_LOGITS}",
            "ModuleList ModuleDict ParameterList": "A plain list or dict will do: "
            "`[nn.Dense(8) for _ in range(3)]`",
            "functional": "The functions are in nn itself: `nn.relu(x)`",
            "linear": "Write `nn.dense(x, weight=np.ones((3, 4)))`",
            "tanh": "What NumPy has is NumPy's: `np.tanh(x)`",
            "dropout": "It is a layer: `nn.Dropout(0.5)`",
            "utils": "To clip gradients, write `optim.Adam(clip_norm=1.0)`",
        }
    ),
    "hotloop.nn.init": _for_each(
        {
            "kaiming_uniform_ kaiming_normal_ HeNormal HeUniform": "A layer takes its "
            "initialisation: `nn.Dense(64, init='he')`",
            "xavier_uniform_ xavier_normal_ GlorotNormal GlorotUniform": "A layer takes its "
            "initialisation: `nn.Dense(64, init='glorot')`",
            "normal_ uniform_": "Write `nn.Dense(64, init=nn.init.Normal(0.02))`",
            "zeros_ ones_ constant_": "Write `nn.Dense(64, init=lambda shape, _: np.zeros(shape))`",
        }
    ),
    "hotloop.losses": LOSSES,
    "hotloop.optim": _for_each(
        {
            "lr_scheduler schedules CosineAnnealingLR CosineDecay OneCycleLR": SCHEDULE,
            "ReduceLROnPlateau": "Write `optim.Adam(lr=optim.Plateau(1e-3))`",
            "StepLR ExponentialLR ExponentialDecay LambdaLR": "An lr may be a function of the "
            "run's progress, from 0 to 1: `optim.SGD(lr=lambda progress: 0.1 * 0.01**progress)`",
            "RMSprop": "The nearest is Adam without momentum: `optim.Adam(betas=(0, 0.99))`",
        }
    ),
    "hotloop.random": _for_each(
        {
            "seed manual_seed set_seed": _SEED,
            "randn standard_normal": "Write `lambda x: x + hl.random.normal(x.shape)`",
            "randn_like": "Write `lambda x: x + hl.random.normal_like(x)`",
            "rand random": "Write `lambda x: x + hl.random.uniform(x.shape)`",
            "rand_like": "Write `lambda x: x + hl.random.uniform_like(x)`",
        }
    ),
    "Model": SETTINGS
    | _for_each(
        {
            "compile": _COMPILE,
            "add build": "A model takes all its layers at once: `hl.Model(layers, (4,))`",
            "eval train": _MODES,
            "state_dict get_weights coefs_": "Write `model.weights()`",
            "named_parameters": "To read them, write `model.weights()`. For PyTorch's tools, such "
            "as DistributedDataParallel, wrap the model: "
            "`import hotloop.torch; hotloop.torch.Module(model)`",
            "parameters": f"To read them, write `model.weights()`. {NO_PARAMETERS}",
            "load_state_dict": "Write `model.set_weights(net.state_dict())`",
            "load load_weights": "Write `model = hl.load('model.safetensors')`",
            "save_weights": "Write `model.save('model.safetensors')`",
            "score test_on_batch": "Write `model.evaluate(x, y)['accuracy']`, "
            "or for a regression its 'r2'",
            "partial_fit train_on_batch zero_grad step": _STEP,
            "cuda cpu": "Pass the device's name, 'cuda' or 'cpu': `model.to('cpu')`",
            "half float double": "Write `hl.Model(layers, (4,), precision='float64')`",
            "requires_grad_": _FREEZE,
            "history loss_curve_": "It is fit's result: "
            "`model.fit(x, y, epochs=5, batch_size=32).loss`",
            "count_params": "Write `print(model.summary())`",
            "get_params set_params": "For scikit-learn's tools, write "
            "`from hotloop.sklearn import MLPClassifier`",
        }
    ),
    "Module": _for_each(
        {
            "compile fit predict evaluate summary parameters named_parameters state_dict "
            "load_state_dict to cuda eval train save": _NEEDS_MODEL,
            "add append": UNPACK_LAYERS,
            "register_buffer": "Assign `nn.Parameter(np.zeros(4), trainable=False)`",
            "weight bias": "The model has the weights: `model.weights()['0.weight']`",
        }
    ),
    "Optimizer": _for_each(
        {
            "step zero_grad apply_gradients": _STEP,
            "param_groups learning_rate": "The rate is `model.lr`, which can be assigned",
        }
    ),
    "History": _for_each(
        {
            "history": HISTORY,
            "best_epoch": "Counted from 0, it is `np.argmin(history.val_loss)`",
            "lr learning_rate": "Record it in a callback: `rates = []; model.fit(x, y, epochs=5, "
            "batch_size=32, callbacks=[lambda model, history: rates.append(model.lr)])`",
        }
    ),
    "Pipeline": _for_each(
        {
            "fit partial_fit get_params set_params": "It is already trained, by hl.train. For "
            "scikit-learn's tools, write "
            "`from hotloop.sklearn import TableClassifier, TableRegressor`",
            "score": "Write `pipeline.evaluate(x, y)['accuracy']`, or for a regression its 'r2'",
            "classes_": "Write `pipeline.classes`",
            "predict_classes": "The labels are `pipeline.predict(x)`",
            "feature_importances_": "For a table, pass rows with their targets to "
            "`pipeline.importance`",
            "summary weights state_dict parameters": "The network is `pipeline.model`, as in "
            "`print(pipeline.model.summary())`",
        }
    ),
    # Outside a trace. Inside one, it is a Tensor.
    "Parameter": _for_each({"item numpy tolist value values data detach cpu": PARAMETER_VALUES}),
    "Tensor": _for_each(
        {
            "view": "Write `x.reshape(x.shape[0], -1)`",
            "unsqueeze": "Write `np.expand_dims(x, 1)`",
            "permute": "Write `x.transpose(0, 2, 1)`",
            "expand expand_as": "Write `np.broadcast_to(x[:, :1], x.shape)`",
            "chunk split": "Give the number of parts: `np.split(x, 2, axis=1)`",
            "gather": "Write `np.take_along_axis(x, x.argmax(axis=1, keepdims=True), axis=1)`",
            "masked_fill": "Write `np.where(x < 0, 0, x)`",
            "clamp": "Write `np.clip(x, 0, 1)`",
            "pow": "Write `x**2`",
            "norm": "Write `np.linalg.norm(x, axis=1)`",
            "dim": "Write `x.ndim`",
            "float": "Write `x.astype(float)`",
            "detach": "Write `nn.stop_gradient(x)`",
            "values indices": "Write `x.max(axis=1)` or `x.argmax(axis=1)`",
            "to cuda cpu contiguous device": "Leave it out: the model places and lays out tensors",
            "item numpy tolist": "It has no values while it is traced: return it, and read it "
            "from the model's predict or apply",
            "requires_grad_ requires_grad": "Drop it: hl.grad differentiates by any tensor",
            "backward grad": "Return the loss, and the model differentiates it. "
            "For a derivative by an input, write `hl.grad(y, x)`",
        }
    )
    | {
        name: f"Write `nn.{name}(x)`"
        for name in ("relu", "sigmoid", "softmax", "log_softmax", "logsumexp")
    },
}

# By what is called, or by its module; and then by a keyword that it lacks, or one that it misses.
# "*" is for too many positional arguments.
ARGUMENTS = {
    "nn": _for_each(
        {
            "activation": ACTIVATION,
            "input_shape input_dim": "The input's shape is the model's: "
            "`hl.Model(layers, input_shape=(4,))`",
            "kernel_initializer": "Write `nn.Dense(64, init='he')`",
            "kernel_regularizer": _WEIGHT_DECAY,
            "device dtype": "They are the model's: "
            "`hl.Model(layers, (4,), device='cpu', precision='float32')`",
            "data_format": "Channels always come first: `images.transpose(0, 3, 1, 2)`",
        }
    ),
    "nn.Softmax": _for_each(
        {
            "dim axis *": "`nn.Softmax()` is over the last axis. For another, write "
            "`lambda x: nn.softmax(x, axis=1)`"
        }
    ),
    "nn.BatchNorm": {
        "epsilon": "Keras' momentum is 1 minus this one, so for its defaults write "
        "`nn.BatchNorm(eps=1e-3, momentum=0.01)`"
    },
    **{
        f"nn.{name}": dict.fromkeys(
            ("normalized_shape", "*"),
            f"It is over the last axis alone, whose size is inferred: `nn.{name}(eps=1e-5)`",
        )
        for name in ("LayerNorm", "RMSNorm")
    },
    "nn.MaxPool2d": {"kernel_size": "Write `nn.MaxPool2d(2)`"},
    "nn.init.Normal": _for_each({"mean *": "Its mean is 0: write `nn.init.Normal(std=0.02)`"}),
    "nn.init.Uniform": _for_each(
        {"a b minval maxval *": "For -0.1 to 0.1, write `nn.init.Uniform(0.1)`"}
    ),
    "optim": _for_each(
        {
            "beta_1 beta_2": "Write `optim.Adam(betas=(0.9, 0.999))`",
            "T_max decay_steps total_iters optimizer": SCHEDULE,
        }
    ),
    "optim.LBFGS": _for_each(
        {"lr line_search_fn": "It always searches for each step's length: write `optim.LBFGS()`"}
    ),
    "losses": _for_each(
        {
            "reduction": "A loss is a mean. For anything else, write a function: "
            "`hl.Model(layers, (4,), loss=lambda output, y: np.sum(abs(output - y)))`",
            "from_logits": "It takes logits, and folds a last Softmax or Sigmoid in: "
            "write `losses.CrossEntropy()` or `losses.BinaryCrossEntropy()`",
        }
    ),
    "hl.Model": _for_each(
        {
            "input_shape": "Give one row's shape: `hl.Model(layers, input_shape=x.shape[1:])`",
            "inputs outputs": "A network is a list of layers, or an nn.Module with a forward "
            "method: `hl.Model(layers, input_shape=(4,))`",
            "lr learning_rate": OPTIMIZER,
            "random_state": _SEED,
            "criterion *": _COMPILE,
            "dtype": "Write `hl.Model(layers, (4,), precision='float32')`",
        }
    ),
    "hl.sweep": _for_each(
        {
            "patience monitor early_stopping callbacks": "A sweep has no early stopping and no "
            "callbacks, so every member trains for all the epochs. Afterwards, train with the best "
            "setting: `model.fit(x, y, epochs=20, batch_size=32, patience=3)`"
        }
    ),
    "model.fit": _for_each(
        {
            "batch_size X max_iter nb_epoch *": FIT,
            "y": f"It takes whole arrays, and no data loader. {FIT}",
            "validation_data eval_set": "Write "
            "`model.fit(x, y, epochs=5, batch_size=32, validation=(x_val, y_val))`",
            "validation_split validation_fraction": VALIDATION_SPLIT,
            "verbose": "Write `model.fit(x, y, epochs=5, batch_size=32, progress=False)`",
            "class_weight": CLASS_WEIGHTS,
            "steps_per_epoch": "Give the total: `model.fit(x, y, steps=100, batch_size=32)`",
            "early_stopping": CALLBACKS,
            "lr learning_rate": "Before fit, write `model.lr = 1e-4`",
            "loss optimizer": _COMPILE,
        }
    ),
    "model.predict": _for_each(
        {"batch_size verbose X": "It makes its own batches, silently: write `model.predict(x)`"}
    ),
    "model.evaluate": _for_each(
        {"batch_size verbose return_dict X": "Write `model.evaluate(x, y)`, which returns a dict"}
    ),
    "model.forward": _for_each({"training *": CALLED_MODEL}),
}

# The next four translate a constructor's call. First, the others' positional arguments.
_CONVOLUTION = "in_channels out_channels kernel_size stride padding"
_KERAS_CONVOLUTION = "filters kernel_size strides padding"
_ADAM = "params lr betas eps weight_decay"
POSITIONS = {
    "nn.Dense": ("in_features out_features bias", "units bias", "units activation"),
    "nn.Conv1d": (f"{_CONVOLUTION} dilation groups bias", _KERAS_CONVOLUTION),
    "nn.Conv2d": (f"{_CONVOLUTION} dilation groups bias", _KERAS_CONVOLUTION),
    "nn.ConvTranspose2d": (f"{_CONVOLUTION} output_padding groups bias dilation",),
    "nn.MaxPool2d": ("kernel_size stride padding",),
    "nn.AvgPool2d": ("kernel_size stride padding ceil_mode count_include_pad",),
    "nn.BatchNorm": ("num_features eps momentum",),
    "nn.GroupNorm": ("num_groups num_channels eps",),
    "nn.LayerNorm": ("normalized_shape eps",),
    "nn.RMSNorm": ("normalized_shape eps",),
    "nn.ReLU": ("inplace",),
    "nn.SiLU": ("inplace",),
    "nn.LeakyReLU": ("negative_slope inplace",),
    "nn.Dropout": ("p inplace",),
    "optim.SGD": ("params lr momentum",),
    "optim.Adam": (_ADAM,),
    "optim.AdamW": (_ADAM,),
    "optim.Muon": ("params lr weight_decay momentum",),
    "optim.LBFGS": ("params lr",),
    "losses.CrossEntropy": ("weight",),
}
# What a value must be to pass for that argument, where hotloop's constructor would not check it.
TYPES: dict[str, Any] = _for_each(
    {
        "in_features in_channels num_features num_channels normalized_shape": Integral,
        "inplace": bool,
        "params weight": Iterable,
        "activation": (str, Callable, NoneType),
    }
)
# Arguments to leave out, and why.
NEEDLESS = _for_each(
    {
        "in_features in_channels num_features num_channels normalized_shape": _INFERRED,
        "inplace": "The compiler reuses memory itself",
        "params": "An optimizer takes no parameters, and is passed to hl.Model as optimizer=",
        "fused foreach": "The update is always fused",
        "name": "Layers are named by their position or their attribute",
    }
)
# Arguments with the same meaning.
RENAMED = _for_each(
    {
        "out_features": "units",
        "out_channels filters": "channels",
        "strides": "stride",
        "dilation_rate": "dilation",
        "pool_size": "kernel_size",
        "use_bias": "bias",
        "num_groups": "groups",
        "num_embeddings input_dim": "count",
        "embedding_dim output_dim": "width",
        "negative_slope alpha": "slope",
        "rate": "p",
        "scale_factor": "factor",
        "epsilon": "eps",
        "requires_grad": "trainable",
        "learning_rate learning_rate_init": "lr",
        "global_clipnorm": "clip_norm",
        "ns_steps": "steps",
        "adjust_lr_fn": "adjust_lr",
        "history_size": "history",
        "weight class_weight": "class_weights",
    }
)

# Values of an option, where the most similar text would be the wrong one or none.
VALUES = _for_each(
    {
        "categorical_crossentropy sparse_categorical_crossentropy log_loss nll": "cross_entropy",
        "bce": "binary_cross_entropy",
        "mean_squared_error squared_error l2": "mse",
        "mean_absolute_error absolute_error l1": "mae",
        "he_normal he_uniform kaiming": "he",
        "glorot_normal glorot_uniform xavier": "glorot",
        "fp16 half mixed_float16": "float16",
        "fp32": "float32",
    }
)

# By a regular expression for the message of an error in a traced function.
IN_TRACES = {
    r"\bgrad\(\) (got an unexpected|takes 2)": "hl.grad takes only y and x, and its result can "
    "always be differentiated again: `hl.grad(y, x)`",
    r"(uniform|normal)\(\) got an unexpected keyword argument 'size'": SHAPE_FIRST,
    r"argument '(dim|keepdim)'": "The keywords are NumPy's: `x.sum(axis=1, keepdims=True)`",
    r"must be Tensor, not Tensor|expected Tensor as element|invalid combination of arguments": (
        "PyTorch's functions take only its own tensors. Use NumPy's and hotloop.nn's, "
        "as in `np.concatenate([nn.relu(x), np.tanh(x)], axis=1)`"
    ),
    r"Sequential\.forward\(\) got an unexpected keyword": ONLY_INPUT,
    r"'Tensor' object is not callable": "For x.size(0), write `x.shape[0]`",
    r"Tensor\.flatten\(\)": "For x.flatten(1), write `x.reshape(x.shape[0], -1)`",
    r"\(\d, \d\) is no order of the axes": "To swap two axes, write `x.swapaxes(1, 2)`",
    r"repeat\(\) takes": "For PyTorch's repeat, write `np.tile(x, (1, 1, 2))`",
    r"_pool2d\(\) takes": "The stride is a keyword: `nn.max_pool2d(x[:, None], 2, stride=2)`",
}

# By a regular expression for the full name of another library's function that it came through.
IN_FUNCTIONS = {
    r"torch\.autograd\.grad": "PyTorch's autograd takes only its own tensors. Use hl.grad, which "
    "returns no tuple: `hl.grad(y, x)`",
    r"torch\.nn\.functional\.\w*(loss|entropy|kl_div)": "PyTorch's losses take only its own "
    f"tensors. {OWN_LOSS}",
}

# By the suffix of another format's files.
FILES = _for_each(
    {
        ".pt .pth .ckpt": "If it is PyTorch's, load it there and write "
        "`hl.from_torch(net, input_shape=(4,))`, or `model.set_weights(net.state_dict())`",
        ".h5 .hdf5 .keras": "If it is Keras', build the same Model and copy each weight, as in "
        "`model.set_weights({'0.weight': kernel.T})`",
        ".pkl .pickle .joblib": "If it is a pickle that you trust, open it with what wrote it",
        ".onnx": "hotloop only writes ONNX. Keep a model with `model.save('model.safetensors')`",
    }
)
