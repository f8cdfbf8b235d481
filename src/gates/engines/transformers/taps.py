"""Breakpoints in a transformers model, as hooks that last for one pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gates.checkpoint.families import FAMILIES
from gates.engines.transformers.attention import attend, attending_with
from gates.engines.transformers.experts import experts_module
from gates.engines.transformers.roles import Roles, RoleWeight
from gates.settings.policy import ROLES

Visit = Callable[[Tensor], Tensor]
"""Takes and returns [..., width]."""
Attach = Callable[[Visit, ExitStack], None]
Breakpoints = dict[tuple[str, int | None], Attach]

_NORMS = {
    "attn_norm": ("input_layernorm", "ln_1"),
    "mlp_norm": ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2"),
}
_SIBLINGS = {"qkv": ("q_proj", "k_proj", "v_proj"), "gate_up": ("gate_proj", "up_proj")}
# Families whose attention is known to hand its rotated queries and keys straight to the attention function.
_ROPE_FAMILIES = (*FAMILIES, "qwen2_moe")
_ROPE_TAP = "gates_rope_tap"


def find_breakpoints(model: Any, roles: Roles) -> Breakpoints:
    """Those that this architecture has. `logits` needs no hook, and is not among them."""
    found: Breakpoints = {}
    for head in roles.of("head", None):
        found["final_norm", None] = partial(at_input, model.get_submodule(head.module))
    if roles.layers is None:
        return found
    layers = model.get_submodule(roles.layers)
    found["embedding", None] = partial(at_input, layers[0])
    for index, layer in enumerate(layers):
        for op, attach in _layer_breakpoints(model, roles, layer, index):
            found[op, index] = attach
    return found


def _layer_breakpoints(model: Any, roles: Roles, layer: Any, index: int) -> Iterator[tuple[str, Attach]]:
    if any(hasattr(layer, name) for name in _NORMS["attn_norm"]):
        for op, names in _NORMS.items():
            if norm := next((getattr(layer, name) for name in names if hasattr(layer, name)), None):
                yield op, partial(at_output, norm)
    block = _mixed_block(roles, index)
    for role in ("qkv", "attn_out") if block else ROLES:
        matrices = roles.of(role, index)
        parts = {matrix.module.rpartition(".")[2]: model.get_submodule(matrix.module) for matrix in matrices}
        siblings = _SIBLINGS.get(role, ())
        if len(matrices) == 1 and matrices[0].attribute == "weight":
            (module,) = parts.values()
            if role == "attn_out":
                yield "attention", partial(at_input, module)
            yield role, partial(at_output, module)
        elif matrices and len(matrices) == len(siblings) and parts.keys() == set(siblings):
            yield role, partial(at_siblings, [parts[name] for name in siblings])
        elif parts.keys() == {"q_proj", "k_proj"} and getattr(layer.self_attn, "v_proj", True) is None:
            yield role, partial(_at_keys_as_values, layer.self_attn)
        elif matrices and role == "down":
            block = _block_of(roles, matrices[0])
    if len(routers := roles.of("router", index)) == 1:
        yield "router", partial(_at_product, model.get_parameter(routers[0].name))
    if (experts := experts_module(layer)) is not None:
        yield "experts", partial(at_output, experts)
    elif (routed := roles.of("expert_down", index)) and not block:
        yield "experts", partial(at_output, layer.get_submodule(_block_of(roles, routed[0])))
    if block:
        yield "down", partial(at_output, layer.get_submodule(block))
    config = model.config.get_text_config(decoder=True)
    if config.model_type in _ROPE_FAMILIES and not getattr(config, "num_kv_shared_layers", 0):
        yield "rope", partial(_at_rope, layer.self_attn)
    yield "layer_output", partial(at_output, layer)


def _mixed_block(roles: Roles, index: int) -> str | None:
    """The block whose output stands for `down`, where it adds shared experts to the routed ones."""
    shared, routed = roles.of("down", index), roles.of("expert_down", index)
    blocks = {_block_of(roles, matrix) for matrix in (*shared, *routed)}
    return blocks.pop() if shared and routed and len(blocks) == 1 else None


def _block_of(roles: Roles, matrix: RoleWeight) -> str:
    return matrix.module.removeprefix(f"{roles.layers}.{matrix.layer}.").partition(".")[0]


def _at_product(weight: Any, visit: Visit, stack: ExitStack) -> None:
    """A router's module also chooses, so its scores are no module's output."""
    stack.enter_context(_set(weight.use, "visit", visit))


def at_output(module: nn.Module, visit: Visit, stack: ExitStack) -> None:
    def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return visit(output)
        return (visit(output[0]), *output[1:])

    stack.enter_context(module.register_forward_hook(hook))


def at_input(module: nn.Module, visit: Visit, stack: ExitStack) -> None:
    def hook(_module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args:
            return (visit(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": visit(kwargs["hidden_states"])}

    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))


def at_siblings(parts: Sequence[nn.Module], visit: Visit, stack: ExitStack) -> None:
    """Linears with one input, as one breakpoint. The first to be called computes them all."""
    forwards = [part.forward for part in parts]
    ready: dict[int, Tensor] = {}

    def forward(index: int, inputs: Tensor) -> Tensor:
        if index not in ready:
            outputs = [plain(inputs) for plain in forwards]
            widths = [output.shape[-1] for output in outputs]
            ready.update(enumerate(visit(torch.cat(outputs, dim=-1)).split(widths, dim=-1)))
        return ready.pop(index).contiguous()

    for index, part in enumerate(parts):
        stack.enter_context(_set(part, "forward", partial(forward, index)))


def _at_keys_as_values(attention: Any, visit: Visit, stack: ExitStack) -> None:
    """A layer of Gemma 4 without `v_proj` shows its keys' projection twice."""
    values = nn.Identity()
    vars(values)["forward"] = attention.k_proj.forward
    stack.enter_context(_set(attention, "v_proj", values))
    at_siblings([attention.q_proj, attention.k_proj, values], visit, stack)


def _at_rope(attention: Any, visit: Visit, stack: ExitStack) -> None:
    """Rope is no module, but its results are the arguments of the attention function."""
    from transformers import AttentionInterface

    AttentionInterface.register(_ROPE_TAP, _attend_after_tap)
    stack.enter_context(_set(attention, "config", attending_with(attention, _ROPE_TAP)))
    stack.enter_context(_set(attention, "visit_rope", visit))


def _attend_after_tap(attention: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
    heads, count = query.shape[1:3]  # [rows, heads, positions, head_dim]
    both = torch.cat((query, key[:, :, -count:]), dim=1).transpose(1, 2)
    both = attention.visit_rope(both.flatten(2)).view(both.shape).transpose(1, 2)
    key[:, :, -count:] = both[:, heads:]  # In place: `key` is the cache's own tensor.
    return attend(attention, both[:, :heads].contiguous(), key, *args, **kwargs)


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
