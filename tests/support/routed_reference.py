"""transformers' logits along the routes that an engine took.

Where two experts are nearly tied, bf16 operands and fp32 ones may rightly choose differently, and from there
on they compute different things. So the reference takes the engine's experts, at its own weights for them,
and the choices are judged apart.
"""

import torch
from torch.overrides import TorchFunctionMode


class Routed(TorchFunctionMode):
    """Stands in for each router's `topk`, in the order of the layers."""

    def __init__(self, routes):
        super().__init__()
        self._layers = iter(() if routes is None else routes.long().unbind(1))
        self.regrets = [torch.zeros(0)]
        """For each token and layer, by how much the worst expert taken scores below the last one due."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        own = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return own
        scores, taken = args[0], next(self._layers)
        assert taken.shape == own.indices.shape
        assert (taken.sort().values.diff() > 0).all()
        worst, due = scores.gather(1, taken).amin(1), own.values.amin(1)
        self.regrets.append(due - worst if (scores < 0).any() else (due / worst).log())
        return scores.gather(1, taken), taken


@torch.no_grad()
def routed_logits(model, engine, tokens, steps):
    """Those of the last `steps` + 1 tokens, and the regrets."""
    routes = engine.routes([tokens[:-steps]], [[*tokens[-steps:], 0]], 1)
    with Routed(routes and routes[0]) as routed:
        logits = model(torch.tensor([tokens])).logits[0, -steps - 1 :]
    return logits, torch.cat(routed.regrets)
