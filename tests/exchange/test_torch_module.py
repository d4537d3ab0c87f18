"""`hotloop.torch.Module` against the same layers in PyTorch, in float64."""

import copy
import io

import cases
import drawn_networks
import image_cases
import numpy as np
import pytest
import torch
from support import GRADIENT_TOLERANCES, assert_close, blobs, classifier, regressor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch_cases import as_list, draws

import hotloop as hl
from hotloop import nn
from hotloop.torch import Module

pytestmark = pytest.mark.variants("cpu", "cuda")
on_a_gpu = pytest.mark.variants("cuda")
FIELD = [*[nn.Dense(64), nn.ReLU()] * 4, nn.Dense(3)]


@pytest.fixture(autouse=True)
def torch_on_the_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    torch.manual_seed(0)


def one_pass(module, x, grad_output):
    """The output, the gradient by the input, and those by the weights."""
    x = x.clone().requires_grad_()
    output = module(x)
    by_input, *rest = torch.autograd.grad(
        output, [x, *module.parameters()], grad_output.to(output.dtype)
    )
    by_weights = torch.cat([each.flatten() for each in rest])
    return [each.detach().cpu() for each in (output, by_input, by_weights)]


def assert_agrees(model, x, training, device):
    ours, theirs = Module(model).train(training), model.to_torch().double().to(device)
    x = torch.tensor(x, device=device).double()
    grad_output = torch.randn(len(x), *model.output_shape, device=device)
    actual, expected = (
        one_pass(ours, x, grad_output),
        one_pass(theirs.train(training), x, grad_output),
    )
    for name, *pair in zip(("output", "by input", "by weights"), actual, expected, strict=True):
        assert_close(*pair, model.precision, name, GRADIENT_TOLERANCES, floor=1e-12)
    for name, value in theirs.state_dict().items():
        if "running" in name or "tracked" in name:
            assert_close(ours.state_dict()[name].cpu(), value.cpu(), model.precision, name)


@pytest.mark.variants("cpu", "cuda-layered", "cuda-fused")
@pytest.mark.parametrize("seed", range(9))
def test_dense_networks(device, seed):
    case = cases.draw(seed, widest=64)
    assert_agrees(case.model(device, ("float32", "float64")[seed % 2]), case.x, False, device)


@pytest.mark.parametrize("seed", range(7))
def test_image_networks(device, seed):
    case = image_cases.draw(seed)
    case.layers = [layer for layer in case.layers if not isinstance(layer, nn.Dropout)]
    assert_agrees(
        case.model(device, "float64" if seed % 2 else "float32"), case.x, seed != 3, device
    )


@pytest.mark.variants("cpu", "cuda-layered", "cuda-fused")
@pytest.mark.parametrize("seed", range(10))
def test_networks_with_branches_and_frozen_weights(device, seed):
    drawn = drawn_networks.draw(seed)
    model = drawn.model("reference")
    training = not draws(model)
    results = []
    for module in (Module(model.to(device)), model.to_torch().to(device)):
        inputs = [torch.tensor(x[:19], device=device).double().requires_grad_() for x in drawn.x]
        outputs = as_list(module.train(training)(*inputs))
        sum(y.sin().sum() for y in outputs).backward()
        found = {f"y{index}": y.detach() for index, y in enumerate(outputs)}
        for name, each in (*enumerate(inputs), *module.named_parameters()):
            found[f"by {name}"] = torch.zeros_like(each) if each.grad is None else each.grad
        results.append(found | module.state_dict())
    assert results[0].keys() == results[1].keys()
    for name, expected in results[1].items():
        assert_close(results[0][name].cpu(), expected.cpu(), "float64", name, floor=1e-10)


class Towers(nn.Module):
    def __init__(self):
        self.table, self.dense, self.gain = nn.Embedding(5, 3), nn.Dense(3), nn.Parameter(2.0)
        self.unused = nn.Parameter(np.ones(2))

    def forward(self, ids, x, _):
        h = self.dense(x)
        noise = hl.random.normal_like(h)
        return {"score": (self.table(ids) * h).sum(axis=1) * self.gain, "noisy": h * noise, "x": x}


class Fifteen(nn.Module):
    def __init__(self):
        self.gain = nn.Parameter(2.0)

    def forward(self, *xs):
        return tuple(self.gain * index * x for index, x in enumerate(xs))


def test_the_most_inputs_and_outputs_and_the_gradients_by_them(device):
    model, ones = hl.Model(Fifteen(), [(1,)] * 15, device=device), (np.ones((4, 1)),) * 15
    expected = [2 * index * x for index, x in enumerate(ones)]
    np.testing.assert_array_equal(model.forward(ones, training=True), expected)
    model.backward(grad=ones)
    np.testing.assert_array_equal(model.input_gradient(), expected)
    xs = [torch.ones(4, 1, device=device, requires_grad=True) for _ in ones]
    sum(Module(model)(*xs)).sum().backward()
    np.testing.assert_array_equal([x.grad.cpu() for x in xs], expected)


def test_several_inputs_and_outputs(device):
    model = hl.Model(
        Towers(), [(), (4,), (2,)], loss=lambda out, y: out["score"] - y, device=device
    )
    module = Module(model.freeze("table.*")).eval()
    ids = torch.randint(5, (2, 6), device=device)
    x, other = (torch.randn(2, 6, size, device=device, requires_grad=True) for size in (4, 2))
    outputs = module(ids, x, other)
    assert outputs["score"].shape == (2, 6) and torch.equal(outputs["x"], x)
    outputs["noisy"].sum().backward()
    weights = dict(module.named_parameters())
    assert other.grad is None and weights["table.weight"].grad is None is weights["unused"].grad
    noise = outputs["noisy"] / torch.nn.functional.linear(x, *module.dense.parameters())
    assert torch.allclose(weights["dense.bias"].grad, noise.sum((0, 1)), rtol=0.05, atol=0.05)
    stored = io.BytesIO()
    torch.save(module, stored)
    stored.seek(0)
    loaded = torch.load(stored, weights_only=False).requires_grad_()
    (score := loaded((ids, x, other))["score"]).sum().backward()
    assert torch.equal(score, outputs["score"]) and loaded.table.weight.grad.any()
    assert module.to_model(device).frozen == ["table.weight"] and not loaded.to_model(device).frozen
    with pytest.raises(hl.InputError, match="takes 3 inputs, not 2"):
        module(ids, x)
    with pytest.raises(hl.InputError, match="do not have the same rows"):
        module(ids[0], x, other)


@pytest.mark.variants("cpu")  # on a GPU, a failed assertion ends PyTorch's work for good
@pytest.mark.parametrize("bad", [-1, 1.5, 5, np.nan])
@pytest.mark.parametrize("layer", [nn.Embedding(5, 5), lambda x: nn.one_hot(x, 5)])
def test_a_bad_id_is_an_error_and_changes_nothing(device, layer, bad):
    module = Module(hl.Model([layer, nn.Flatten(), nn.BatchNorm()], 2, device=device))
    module(x := torch.tensor([[0.0, 4], [1, 2], [3, 3]]))
    before = copy.deepcopy(module.state_dict())
    x[2, 1] = bad
    with pytest.raises(hl.InputError, match="from 0 to 4, but one in row 2 is not"):
        module(x)
    assert all(torch.equal(each, before[name]) for name, each in module.state_dict().items())


@pytest.mark.variants("cuda", "cuda-sm75", "cuda-sm89")
@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_long_ragged_batch_on_tensor_cores(device, precision):
    layers = [nn.Tanh() if layer == nn.ReLU() else layer for layer in FIELD]
    model = hl.Model(layers, 32, device=device, precision=precision)
    assert_agrees(model, np.random.default_rng(0).normal(size=(70_001, 32)), True, device)


def test_it_trains_inside_a_larger_model_as_pytorchs_layers_do(device):
    layers = [nn.Dense(16), nn.BatchNorm(), nn.Tanh(), nn.Dense(4)]
    model = hl.Model(layers, 8, device=device, precision="float64")
    x, y = (torch.tensor(each, device=device) for each in blobs())
    ends, outputs = [torch.nn.Linear(5, 8), torch.nn.Linear(4, 3)], []
    for middle in (Module(model), model.to_torch().train()):
        first, last = copy.deepcopy(ends)
        whole = torch.nn.Sequential(first, middle, last).double().to(device)
        optimizer = torch.optim.SGD(whole.parameters(), 0.1, momentum=0.9)
        for _ in range(20):
            optimizer.zero_grad()
            # Two calls of different lengths await one backward pass.
            scores = torch.cat([whole(x[:70].double()), whole(x[70:].double())])
            torch.nn.functional.multi_margin_loss(scores, y).backward()
            optimizer.step()
        outputs.append(whole.eval()(x.double()).detach().cpu())
    assert_close(*outputs, "float64")
    assert np.mean(outputs[0].argmax(1).numpy() == y.cpu().numpy()) > 0.9


@pytest.mark.variants("cpu", "cuda-layered", "cuda-fused")
def test_each_call_has_its_own_masks_from_pytorchs_generator(device):
    model = hl.Model([nn.Dropout(0.5), nn.Dense(40, bias=False)], 40, device=device)
    model.set_weights({"1.weight": np.eye(40)})
    module, x = Module(model), torch.ones(50, 40, device=device, requires_grad=True)
    torch.manual_seed(1)
    outputs = [module(x), checkpoint(module, x, use_reentrant=False)]
    assert not torch.equal(*outputs)
    for output in outputs:
        assert 0.8 < output.mean() < 1.2 and output.unique().tolist() == [0, 2]
        assert torch.equal(torch.autograd.grad(output.sum(), x)[0], output)
    torch.manual_seed(1)
    assert torch.equal(module(x), outputs[0]) and torch.equal(module.eval()(x), x)


def test_each_backward_pass_has_its_own_calls_weights_and_activations(device):
    model = regressor(device, precision="float64")
    xs = [torch.randn(rows, 5, device=device, dtype=torch.float64) for rows in (9, 9, 12, 70)]
    found = []
    for module in (Module(model), model.to_torch().to(device)):
        outputs = [module(x).sin().sum() for x in xs]
        with torch.no_grad():
            module(2 * xs[3])
        by = list(module.parameters())
        grads = [torch.autograd.grad(outputs[i], by, retain_graph=True) for i in (3, 0, 2, 0, 0, 1)]
        found.append(torch.cat([each.flatten() for some in grads for each in some]).cpu())
    assert_close(*found, "float64")

    module = Module(model)
    earlier = module(xs[0]).sin().sum()
    module.get_parameter("2.weight").data.mul_(3)
    assert not torch.allclose(module(xs[0]).sin().sum(), earlier)
    by_earlier = torch.autograd.grad(earlier, list(module.parameters()))
    assert_close(
        *(torch.cat([g.flatten() for g in each]).cpu() for each in (by_earlier, grads[1])),
        "float64",
    )


def test_a_forward_derivative_is_refused_without_grad_too(device):
    module, x = Module(regressor(device)), torch.ones(4, 5, device=device)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises((hl.InputError, RuntimeError)):
        module(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("has_grad", [False, True])
@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.func.vmap, make_fx])
def test_transforms_are_refused(device, transform, has_grad):
    with torch.set_grad_enabled(has_grad), pytest.raises(hl.InputError, match="or transformed"):
        transform(Module(regressor(device)))(torch.ones(4, 5, device=device))


def test_shapes_types_and_copies(device):
    model = regressor(device)
    module, x = Module(model), torch.randn(7, 3, 6, device=device)[:, :, 1:]
    with torch.inference_mode():
        expected = module(x).clone()
    np.testing.assert_allclose(
        expected.cpu().reshape(-1, 2), model.predict(x.cpu().reshape(-1, 5)), atol=1e-6
    )
    assert torch.equal(module(x[0, 1]), expected[0, 1])
    module(x[:0]).sum().backward()
    assert not any(each.grad.any() for each in module.parameters())
    stored = io.BytesIO()
    torch.save(module, stored)
    stored.seek(0)
    other = Module(regressor(device, seed=1))
    other.load_state_dict(model.to_torch().state_dict())
    for twin in (copy.deepcopy(module), torch.load(stored, weights_only=False), other):
        assert torch.equal(twin(x), expected)
    with torch.autocast(device, torch.bfloat16):
        assert module(x.bfloat16()).dtype == torch.float32
    assert torch.autograd.gradcheck(module.cpu().double(), x.cpu().double().requires_grad_())
    with torch.no_grad():
        module.get_parameter("2.bias").add_(1)
    assert module.to_model(device).precision == "float64"
    actual = module.to_model(device).predict(x[0].cpu())
    np.testing.assert_allclose(actual, expected[0].cpu() + 1, atol=1e-5)


def test_a_network_without_weights(device):
    module = Module(hl.Model([nn.Flatten(), nn.ReLU()], (2, 3), device=device))
    x = torch.randn(4, 2, 3, device=device, requires_grad=True)
    module(x).sum().backward()
    assert torch.equal(x.grad, (x > 0).float())


def test_inside_torch_compile(device):
    module, x = Module(regressor(device)), torch.randn(9, 5, device=device)
    compiled = torch.compile(lambda x: module(x.sin()).square().sum(), backend="aot_eager")
    actual, expected = (
        torch.autograd.grad(loss, module.get_parameter("0.weight"))[0]
        for loss in (compiled(x), module(x.sin()).square().sum())
    )
    assert torch.allclose(actual, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, x: torch.optim.swa_utils.update_bn([x], m), "layer 1 has a new momentum"),
        (lambda m, x: setattr(m.get_submodule("2.body.0"), "p", 0), "2.body.0 has a new p"),
        (lambda m, x: m.add_module("3", torch.nn.Tanh()), "its layers were replaced"),
        (lambda m, x: prune.l1_unstructured(m.get_submodule("0"), "weight", 1), "0 has a hook"),
    ],
)
def test_a_change_that_the_kernels_would_ignore_is_refused(device, change, message):
    layers = [nn.Dense(4), nn.BatchNorm(), nn.Residual([nn.Dropout(0.5)]), nn.ReLU()]
    original, x = Module(hl.Model(layers, 5, device=device)), torch.randn(9, 5, device=device)
    module = copy.deepcopy(original)
    module.register_forward_hook(lambda *_: None)
    assert module(x).shape == original(x).shape
    with pytest.raises(hl.InputError, match=message):
        change(module, x)
        module(x)


def test_mistakes(device):
    module, x = Module(classifier(device)), torch.zeros(4, 5, device=device)
    with pytest.raises(hl.InputError, match=r"shape \(4, 4\), but the module takes rows of \(5,\)"):
        module(x[:, 1:])
    with pytest.raises(hl.InputError, match="x is on meta"):
        module(x.to("meta"))
    with pytest.raises(hl.InputError, match="must be float32 or float64"):
        copy.deepcopy(module).half()(x)
    with pytest.raises(hl.InputError, match="not ndarray"):
        module(x.cpu().numpy())
    with pytest.raises(hl.InputError, match="cannot be traced"):
        torch.jit.trace(module, x)
    (resized := copy.deepcopy(module)).get_parameter("3.bias").data = x.new_zeros(9)
    with pytest.raises(hl.InputError, match="cannot change their shapes"):
        resized(x)
    module.get_submodule("2").eval()
    with pytest.raises(hl.InputError, match="as a whole"):
        module(x)


@on_a_gpu
@pytest.mark.unguarded
def test_it_runs_on_pytorchs_stream_without_a_copy_or_a_wait(device):
    module = Module(hl.Model(FIELD, 32, device=device, precision="bfloat16"))
    source, grad_output = torch.randn(5000, 32, device=device), torch.randn(5000, 3, device=device)
    expected, x = one_pass(module, source, grad_output), torch.zeros_like(source)
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()) * 2:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x.zero_()
            module.zero_grad()
            torch.cuda._sleep(1_000_000_000)
            output = module(x.copy_(source))
            output.backward(grad_output)
            is_busy = not stream.query()
            assert torch.equal(output.cpu(), expected[0])
            actual = torch.cat([each.grad.flatten() for each in module.parameters()]).cpu()
        assert_close(actual, expected[2], "float32")
        del output
    assert is_busy


@on_a_gpu
def test_it_can_be_part_of_a_cuda_graph(device):
    module, x = Module(hl.Model(FIELD, 32, device=device)), torch.zeros(300, 32, device=device)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        module(x).square().sum().backward()
    module.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        module(x).square().sum().backward()
    x.normal_()
    graph.replay()
    weight = module.get_parameter("0.weight")
    assert torch.equal(weight.grad, torch.autograd.grad(module(x).square().sum(), weight)[0])
