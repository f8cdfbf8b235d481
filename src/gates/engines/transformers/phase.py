"""One pass through a transformers model."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gates.engines.native import torch_ops
from gates.engines.protocols import Placement, Step, Tap
from gates.engines.transformers.attention import BLOCK, can_split, in_blocks
from gates.engines.transformers.experts import record_choices
from gates.engines.transformers.roles import Roles
from gates.engines.transformers.taps import find_breakpoints


class Pass(NamedTuple):
    step: Step
    output: Any
    """The model's own."""
    routes: list[Tensor]
    """One [tokens, routed layers, chosen], where every routed layer hands its experts their ids."""


class Phase:
    """The modules that run in prefill or in decode, and the placements that count their passes."""

    def __init__(self, module: Any, roles: Roles, device: torch.device) -> None:
        self.module, self._roles, self._device = module, roles, device
        self.breakpoints = find_breakpoints(module, roles)
        self.placements: list[Placement] = []
        self.attended_whole = False
        """A long pass could not attend in blocks."""
        self._accepted = inspect.signature(module.forward).parameters
        self._choices = record_choices(module, roles)
        ran: set[str] = set()
        self._ran = ran
        for name in {matrix.module for matrix in roles.matrices}:
            module.get_submodule(name).register_forward_hook(lambda *_, name=name: ran.add(name))

    @torch.no_grad()
    def run(
        self, ids: Tensor, tap: Tap | None, ends: Tensor | None = None, only_ends: bool = False, **inputs: Any
    ) -> Pass:
        """`ends` is the column of each row's last token, where rows are padded on the right.

        With `only_ends`, the other columns were seen in earlier steps, and the tap is spared them.
        """
        last = torch.arange(len(ids), device=ids.device), -1 if ends is None else ends

        def visit(tap: Tap, op: str, layer: int | None, output: Tensor) -> Tensor:
            values = output.to(self._device)  # The layer may run on another GPU.
            if not only_ends and op != "final_norm":
                values = tap(op, layer, values.flatten(0, -2))
            else:
                values = values.reshape(len(ids), -1, output.shape[-1]).clone()
                values[last] = tap(op, layer, values[last])
            return values.view(output.shape).to(output.device)

        if "logits_to_keep" in self._accepted and ends is None:
            inputs["logits_to_keep"] = 1
        if "attention_mask" in self._accepted and "attention_mask" not in inputs:
            # Or some models warn of tokens that look like pads.
            inputs["attention_mask"] = torch.ones_like(ids)
        self._ran.clear()
        self._choices.clear()
        with ExitStack() as stack:
            if ids.shape[1] > BLOCK and can_split(type(self.module.get_decoder()).__module__):
                stack.enter_context(in_blocks(self.module))
            elif ids.shape[1] > BLOCK:
                self.attended_whole = True
            if tap is not None:
                for (op, layer), attach in self.breakpoints.items():
                    attach(partial(visit, tap, op, layer), stack)
            output = self.module(input_ids=ids, return_dict=True, **inputs)
        for placement in self.placements:
            matrices = self._roles.of(placement.role, placement.layer)
            placement.calls += any(matrix.module in self._ran for matrix in matrices)

        logits = output.logits[last].float()
        if tap is not None:
            logits = tap("logits", None, logits)
        step = Step(logits, torch_ops.argmax(logits))
        return Pass(step, output, self._routes(ids.shape, last if only_ends else None))

    def _routes(self, shape: torch.Size, last: Any) -> list[Tensor]:
        choices = [self._choices.get(layer) for layer in self._roles.experts]
        found = [each.to(self._device) for each in choices if each is not None and len(each) == shape.numel()]
        if len(found) < len(choices) or len({each.shape for each in found}) != 1:
            return []
        routes = torch.stack(found, dim=1).int()
        return [routes if last is None else routes.unflatten(0, shape)[last]]
