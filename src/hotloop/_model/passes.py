"""One forward pass that holds what a backward pass needs, and lets the host look at it."""

import numpy as np

from hotloop._graph.lowering.lowering import Source
from hotloop._graph.traced.nodes import Node
from hotloop._graph.values import Parameter, Tensor
from hotloop._model import steps
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Engine
from hotloop._model.objective import Objective
from hotloop._model.steps import Staging, Variant


class Pass:
    """`batch` needs only the inputs; targets that come later are real numbers, never bytes.

    Its `variant` may add augmentations.
    """

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        batch: Examples,
        frozen: frozenset[str],
        staging: Staging,
        variant: Variant | None = None,
    ) -> None:
        self.objective, self.staging, self.rows = objective, staging, batch.rows
        sources, is_weighted = variant or batch.variant
        loss, targets = objective.built_in_loss, list(objective.shapes)[len(sources) :]
        variant = Variant(
            (*sources, *map(Source, targets)), is_weighted or bool(loss and loss._weighs_rows)
        )
        self._engine = engine
        self._compiled = engine.compiled(
            ("staged", objective.digest, variant, frozen, staging),
            engine.batch_capacity(batch.rows, objective.widest),
            lambda: steps.staged(engine.network, objective, variant, frozen, staging),
        )
        # The nodes are those of the trace that was compiled, which may be an earlier one.
        function = self._compiled.step.function
        assert function
        self.inputs = function.inputs[: len(function.inputs) - objective.target_count]
        self.outputs = function.outputs[sum(objective.counts) :]
        self.layers = steps.top_calls(function)
        self.with_gradients: tuple[Parameter, ...] = ()
        self._grads: dict[Tensor, Tensor] | None = None
        engine.run_once(self._compiled, "forward", batch)

    def _read(self, node: Node, tensor: Tensor) -> Array:
        read = self._compiled.program.read(tensor, tensor.rows or self.rows)
        return self._compiled.step.tensors[node].values(read)

    def values(self, node: Node) -> Array:
        return self._read(node, self._compiled.step.tensors[node].tensor)

    @property
    def has_grads(self) -> bool:
        return self._grads is not None

    def has_grad(self, node: Node) -> bool:
        return self._compiled.step.tensors[node].tensor in (self._grads or {})

    def grad(self, node: Node) -> Array:
        grad = (self._grads or {}).get(self._compiled.step.tensors[node].tensor)
        return np.zeros_like(self.values(node)) if grad is None else self._read(node, grad)

    def backward(self, given: Examples, is_gradient: bool = False) -> float | None:
        """From the targets, or from gradients by the outputs. Returns the loss, if there is one."""
        step, stage = self._compiled.step, "from_gradient" if is_gradient else "from_targets"
        read = {
            name: array
            for name, array in given.arrays.items()
            if name in step.sources_by_stage[stage]
        }
        self._grads = None
        self._engine.run_once(self._compiled, stage, Examples(given.rows, read, given.placed))
        reached = step.gradients_by_stage[stage]
        self.with_gradients = tuple(
            each for each in self._engine.network.trained if each in reached
        )
        self._grads = step.grads[stage]
        if is_gradient:
            return None
        totals = self._compiled.program.totals(range(1))[0]
        return step.readout.scores(totals, self.rows, self.rows).loss
