"""Launches the kernels around the experts' products: the choice, the sort by expert and the weighted sum."""

import torch
from torch import Tensor

from gates.common.errors import InputError
from gates.kernels.contract import Groups, Route, Routing
from gates.kernels.nvrtc import HOPPER, Constants, architecture, can_overlap, launch, load_kernel
from gates.kernels.tiling import group_size

SOURCES = ("threads.cuh", "choose.cuh", "routing.cu")
SORTING_THREADS, COMBINING_THREADS = 1024, 256
MOST_CHOSEN = 32


def constants(experts: int, chosen: int, normalized: bool) -> Constants:
    if chosen > MOST_CHOSEN:
        raise InputError(
            f"Each token takes {chosen} experts, and the GPU's kernels route at most {MOST_CHOSEN}. "
            "Set model.engine=transformers, or run on the CPU."
        )
    return ("EXPERTS", experts), ("CHOSEN", chosen), ("NORMALIZED", int(normalized))


def route(scores: Tensor, routing: Routing) -> Route:
    rows, count = scores.shape
    defined = constants(count, routing.chosen, routing.normalized)
    experts, weights = empty_route(scores, routing.chosen)[:2]
    _launch("route", defined, rows, 32, scores.contiguous(), routing.gains, experts, weights)

    total, size = (
        experts.numel(),
        group_size(rows, routing.chosen, count, architecture(scores.device) == HOPPER),
    )
    room = min(total, (total + count * (size - 1)) // size)
    choices, spans = experts.new_empty(total), experts.new_empty(room, 4)
    _launch("group", defined, 1, SORTING_THREADS, experts, total, size, room, choices, spans)
    return Route(experts, weights, Groups(choices, spans, size))


def empty_route(scores: Tensor, chosen: int) -> Route:
    weights = scores.new_empty(len(scores), chosen)
    return Route(torch.empty_like(weights, dtype=torch.int32), weights)


def combine(products: Tensor, route: Route) -> Tensor:
    (rows, chosen), width = route.weights.shape, products.shape[1]
    sums = products.new_empty(rows, width)
    grid = (rows, -(-width // COMBINING_THREADS))
    arguments = (route.weights, width, sums)
    _launch(
        "combine", constants(chosen, chosen, True), grid, COMBINING_THREADS, products.contiguous(), *arguments
    )
    return sums


def _launch(
    name: str,
    defined: Constants,
    grid: int | tuple[int, int],
    threads: int,
    first: Tensor,
    *rest: Tensor | int | None,
) -> None:
    kernel = load_kernel(name, SOURCES, defined, architecture(first.device))
    launch(kernel, grid, threads, first, *rest, overlap=can_overlap(first.device))
