"""Building the project's engine, and driving it with given tokens."""

import functools

import torch

from gates.checkpoint import open_checkpoint
from gates.engines.native.engine import NativeEngine
from gates.engines.native.weights import WeightStore
from gates.kernels.contract import Batch, Sequences
from gates.settings.model import ModelSettings
from gates.settings.policy import ROLES, RoleFormats
from gates.settings.side import SideSettings


def open_store(path, device):
    return WeightStore(open_checkpoint(ModelSettings(path=str(path))), torch.device(device))


def open_engine(path, device, policy=None, chunk=None):
    return NativeEngine(open_store(path, device), policy or SideSettings(), chunk)


def everywhere(format, head=None, **fields):
    return SideSettings(weights=RoleFormats(**dict.fromkeys(ROLES, format)), head=head or format, **fields)


def random_tokens(count, seed=0, vocab=301):
    return torch.randint(vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def batch_of(positions, tables, prefill):
    """In prefill, of one sequence."""
    rows = len(positions)
    sequences = Sequences((rows,), torch.tensor([0, rows], dtype=torch.int32)) if prefill else None
    return Batch(positions, positions.int(), tables, sequences)


def forced_logits(engine, sequences, steps, slots=None):
    """[sequences, steps + 1, vocab]: prefill up to each one's last `steps` tokens, then decode those."""
    slots = slots or list(range(len(sequences)))
    session = engine.open([max(map(len, sequences))] * (max(slots) + 1))
    session.cache.pool.fill_(torch.nan)  # what was never written must never be read
    first = [
        session.prefill(slot, tokens[: len(tokens) - steps], steps).logits.clone()
        for slot, tokens in zip(slots, sequences, strict=True)
    ]
    logits = [torch.cat(first)]
    for step in range(-steps, 0):
        tokens = torch.tensor([sequence[step] for sequence in sequences], device=engine.device)
        logits.append(session.decode(slots, tokens).logits.clone())
    return torch.stack(logits, dim=1).cpu()


def breakpoint_outputs(tokens, engine, given=None):
    """Each breakpoint's, in a prefill and a decode step. With `given`, the pass goes on with those."""
    session, seen = engine.open([len(tokens)]), {}

    def tap(phase, op, layer, output):
        seen[phase, op, layer] = output.float().clone()
        return output if given is None else given[phase, op, layer].to(output)

    session.prefill(0, tokens[:-1], 1, functools.partial(tap, "prefill"))
    session.decode([0], torch.tensor(tokens[-1:], device=engine.device), functools.partial(tap, "decode"))
    return seen


def relative_error(actual, expected):
    """The worst row's."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def same_bits(first, second):
    return torch.equal(
        first.cpu().contiguous().view(torch.uint8), second.cpu().contiguous().view(torch.uint8)
    )
