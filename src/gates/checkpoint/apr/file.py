"""An APR v2 file, whose tensors have Hugging Face's names or llama.cpp's."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from gates.checkpoint.apr.header import read_apr
from gates.checkpoint.apr.metadata import apr_config, apr_serving, apr_tokenizer, apr_tokens
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.files import fingerprint_files
from gates.checkpoint.gguf.architecture import ROPE_DIVISORS
from gates.checkpoint.gguf.base import GgmlCheckpoint
from gates.checkpoint.gguf.names import gguf_names
from gates.checkpoint.spec import EMBEDDING, HEAD, ModelSpec
from gates.checkpoint.tensors import require_tensors
from gates.results.artifact import ArtifactDifference

_NEIGHBOURS, _HALVES = 0, 2
"""The values of `rope_type`."""
_IN_STACK = re.compile(r"(?<=experts\.)\d+\.(\w+)\.weight$")


class AprCheckpoint(GgmlCheckpoint):
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._metadata, tensors = read_apr(path)
        # An import from GGUF turns the shapes of matrices into torch's order, but not those of stacks.
        self._tensors = {
            name: replace(each, shape=each.shape[::-1]) if name.endswith("_exps.weight") else each
            for name, each in tensors.items()
        }
        self.fingerprint = cache(partial(fingerprint_files, [path]))
        self.tokenizer = cache(partial(apr_tokenizer, self._metadata, name))
        biases = {
            "attention_bias": self._holds("q_proj.bias", "attn_q.bias"),
            "mlp_bias": self._holds("up_proj.bias", "ffn_up.bias"),
        }
        config = apr_config(self._metadata, self._holds("_exps.weight"), name)
        # transformers would else take these from one of the family's released models.
        heads = config["num_attention_heads"]
        usual = {"num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads}
        self._describe(usual | config | biases)
        names = _stored_names(self.spec, self._tensors)
        self.spec = replace(self.spec, tied_head=self._is_tied(names))
        self._serving = apr_serving(self._metadata, name)
        self.end_tokens = self._serving.served_ends
        self._neighbours = FAMILIES[self.spec.family].gguf.neighbours and self._holds("attn_q.weight")
        tables = [each for each in self._tensors if each.endswith("rotary_emb.inv_freq")]
        unused = [names[f"{HEAD}.weight"], *tables]
        require_tensors(self._locate(names), self._tensors, unused, name)
        self._record_types()
        if self._divides_rope():
            self._divide_rope()
        else:
            self.notes += (
                f"{name} runs with plain rope (theta {config['rope_parameters']['rope_theta']:g}) and no "
                "sliding window. APR stores no scaling or window, so only the original can show a loss.",
            )
        self.serving_issues = tuple(self._serving_issues())

    def vocabulary(self) -> dict[str, int]:
        """A token's first id counts, since the list is padded with repeats."""
        return {
            token: index for index, token in reversed([*enumerate(apr_tokens(self._metadata, self.name))])
        }

    def _holds(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self._tensors)

    def _is_tied(self, names: Mapping[str, str]) -> bool:
        """A tied head is written out, and may then be quantized where the embedding is not."""
        head, table = (self._tensors.get(names[f"{each}.weight"]) for each in (HEAD, EMBEDDING))
        if head is None or table is None:
            return head is None
        return (head.dtype, head.shape) == (table.dtype, table.shape) and np.array_equal(
            head.data, table.data
        )

    def _serving_issues(self) -> Iterator[ArtifactDifference]:
        remedy = "Gate the server that will run it."
        stated, run = self._metadata.get("rope_type"), _NEIGHBOURS if self._neighbours else _HALVES
        if stated not in (None, run):
            summary = (
                f"{self.name} has rope_type={stated}, but its tensors' names call for {run}, which ran here. "
                f"A runtime that follows the key would rotate other pairs. {remedy}"
            )
            yield {"name": "rope_type", "summary": summary}
        if ROPE_DIVISORS in self._tensors:
            summary = (
                f"{self.name} holds a rope scaling as {ROPE_DIVISORS}. It is applied here, but APR does not "
                f"define it, so a runtime may ignore it. {remedy}"
            )
            yield {"name": "rope_scaling", "summary": summary}


def _stored_names(spec: ModelSpec, stored: Container[str]) -> dict[str, str]:
    """Our name -> the file's. It may mix spellings: an import from GGUF adds a tied head as `lm_head`."""
    names = {}
    for ours, in_gguf in gguf_names(spec, stored).items():
        module, _, kind = ours.rpartition(".")
        own = [f"{each}.{kind}" for each in FAMILIES[spec.family].spellings(module)]
        own += [_IN_STACK.sub(r"\1", each) for each in own]
        spellings = (*own, *(each.removeprefix("model.") for each in own), in_gguf)
        names[ours] = next((each for each in spellings if each in stored), own[0])
    return names
