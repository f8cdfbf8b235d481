"""An APR v2 file, whose tensors have Hugging Face's names or llama.cpp's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from gates.checkpoint.apr.header import read_apr
from gates.checkpoint.apr.metadata import apr_config, apr_serving, apr_tokenizer, apr_tokens
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import fingerprint_files
from gates.checkpoint.gguf.base import ROPE_DIVISORS, GgmlCheckpoint
from gates.checkpoint.spec import EMBEDDING, HEAD
from gates.checkpoint.tensors import require_tensors
from gates.results.artifact import UNCHECKED

_NEIGHBOURS, _HALVES = 0, 2
"""The values of `rope_type`."""


class AprCheckpoint(GgmlCheckpoint):
    _runtime = "aprender"

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._metadata, self._tensors = read_apr(path)
        self.fingerprint = cache(partial(fingerprint_files, [path]))
        self.tokenizer = cache(partial(apr_tokenizer, self._metadata, name))
        biases = {
            "attention_bias": self._holds("q_proj.bias", "attn_q.bias"),
            "mlp_bias": self._holds("up_proj.bias", "ffn_up.bias"),
        }
        config = apr_config(self._metadata, name)
        # transformers would give a Qwen the head counts and sizes of one of its releases.
        heads = config["num_attention_heads"]
        usual = {"num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads}
        self._describe(usual | config | biases)
        self.spec = replace(self.spec, tied_head=self._is_tied())
        self._serving = apr_serving(self._metadata, name)
        self.end_tokens = self._serving.served_ends
        rotates_neighbours = FAMILIES[self.spec.family].gguf_rope == "neighbours"
        self._neighbours = rotates_neighbours and self._holds("attn_q.weight")
        tables = [each for each in self._tensors if each.endswith("rotary_emb.inv_freq")]
        unused = [self._stored_name(f"{HEAD}.weight"), *tables]
        require_tensors(self._expected(), self._tensors, unused, name)
        self._account()
        if ROPE_DIVISORS in self._tensors:
            self._scale_rope()
        else:
            self.notes += (
                f"{name} runs with plain rope (theta {config['rope_parameters']['rope_theta']:g}) and no "
                "sliding window. APR stores no scaling or window, so only the original can show a loss.",
            )
        self.hazards = tuple({"name": UNCHECKED, "summary": summary} for summary in self._doubts())

    def vocabulary(self) -> dict[str, int]:
        """A token's first id counts, since the list is padded with repeats."""
        return {
            token: index for index, token in reversed([*enumerate(apr_tokens(self._metadata, self.name))])
        }

    def _stored_name(self, name: str) -> str:
        """One file may mix them: an import from GGUF adds a tied head under Hugging Face's name."""
        spellings = (name, name.removeprefix("model."), self._gguf_name(name))
        return next((each for each in spellings if each in self._tensors), name)

    def _holds(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self._tensors)

    def _is_tied(self) -> bool:
        """A tied head is written out, and may then be quantized where the embedding is not."""
        head, table = (self._tensors.get(self._stored_name(f"{each}.weight")) for each in (HEAD, EMBEDDING))
        if head is None or table is None:
            return head is None
        return (head.dtype, head.shape) == (table.dtype, table.shape) and np.array_equal(
            head.data, table.data
        )

    def _doubts(self) -> Iterator[str]:
        remedy = "Gate the server that will run it."
        stated, run = self._metadata.get("rope_type"), _NEIGHBOURS if self._neighbours else _HALVES
        if stated not in (None, run):
            yield (
                f"{self.name} has rope_type={stated}, but its tensors' names call for {run}, which ran here. "
                f"A runtime that follows the key would rotate other pairs. {remedy}"
            )
        if ROPE_DIVISORS in self._tensors:
            yield (
                f"{self.name} holds a rope scaling as {ROPE_DIVISORS}. It is applied here, but APR does not "
                f"define it, so a runtime may ignore it. {remedy}"
            )
