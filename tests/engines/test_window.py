"""Sliding layers keep only their window."""

import random
from dataclasses import replace

import pytest
from support import tiny
from support.driving import forced_logits, open_engine, random_tokens, same_bits

from gates.engines.native import session
from gates.engines.native.cache import PagedCache
from gates.kernels.contract import PAGE


@pytest.mark.slow
@pytest.mark.parametrize(("window", "chunk"), [(8, 23), (17, 64), (33, 5)])
def test_a_ring_of_pages_gives_the_bits_of_a_whole_cache(window, chunk, device, tmp_path, monkeypatch):
    tiny.write_variant(tmp_path, "qwen2_window_on", sliding_window=window)
    engine = open_engine(tmp_path, device, chunk=chunk)
    sequences = [random_tokens(length, seed=length) for length in (190, 75)]
    in_ring, size = forced_logits(engine, sequences, 70), engine.open([190]).cache.pool.nbytes
    whole = replace(
        engine.spec, attention=tuple(replace(each, window=None) for each in engine.spec.attention)
    )
    monkeypatch.setattr(session, "PagedCache", lambda _, *rest: PagedCache(whole, *rest))
    assert engine.open([190]).cache.pool.nbytes > size
    assert same_bits(in_ring, forced_logits(engine, sequences, 70))


def test_the_cache_does_not_grow_past_the_window(tmp_path):
    engine = open_engine(tiny.write_variant(tmp_path, "mistral", sliding_window=32), "cpu", chunk=16)
    short, long = (engine.open([length] * 10).cache.pool.nbytes for length in (100, 4000))
    assert short == long == (10 * (32 + PAGE) + 16) * engine.cache_bytes_read(1)


@pytest.mark.parametrize("seed", range(5))
def test_no_two_tokens_in_sight_share_a_place(seed, tmp_path):
    draw = random.Random(seed)
    window, chunk = draw.randint(1, 70), draw.randint(1, 90)
    spec = tiny.open_path(tiny.write_variant(tmp_path, "mistral", sliding_window=window)).spec
    lengths = [draw.randint(2, 300) for _ in range(3)]
    cache, written, seen = PagedCache(spec, lengths, chunk, "cpu"), {}, {}

    def write(slot, start, end):
        table = cache.tables([slot])[0, 0].tolist()
        written.update({(table[at // PAGE], at % PAGE): (slot, at) for at in range(start, end)})
        seen[slot] = {
            (table[at // PAGE], at % PAGE): (slot, at) for at in range(max(0, start - window + 1), end)
        }
        assert len(seen[slot]) == end - max(0, start - window + 1)
        assert all(each.items() <= written.items() for each in seen.values())
        seen[slot] = {place: owner for place, owner in seen[slot].items() if owner[1] > end - window}

    for slot in [0, 1, 2, 1, 0]:
        prompt = draw.randint(1, lengths[slot] - 1)
        cache.allocate(slot, lengths[slot])
        for start in range(0, prompt, chunk):
            cache.hold(slot, start, min(prompt, start + chunk))
            write(slot, start, min(prompt, start + chunk))
        cache.hold(slot, prompt)
        for position in range(prompt, lengths[slot]):
            write(slot, position, position + 1)
