import pytest
import torch
from support.driving import relative_error, same_bits
from support.weights import normal, rough_weight

from gates.engines.native.dense import DenseMatrix
from gates.engines.native.heads import make_head, score_slack
from gates.engines.native.ops import ops_for
from gates.formats.block_fp8 import BlockFp8
from gates.formats.registry import HEAD_ONLY, find_format
from gates.formats.row_fp8 import RowFp8

VOCAB, HIDDEN = 1501, 200


def build(format, weight):
    """The head, and its matrices."""
    parts = [find_format(name).quantize(weight) for name in HEAD_ONLY[format].matrices]
    if weight.is_cuda:
        from gates.kernels.linear import PackedMatrix

        matrices = [PackedMatrix([[part]]) for part in parts]
    else:
        matrices = [DenseMatrix([part]) for part in parts]
    return make_head(format, matrices, lambda: score_slack(weight), ops_for(weight.device)), matrices


def crowded(seed):
    """Clusters of rows far closer to each other than fp8 can tell, exact copies among them."""
    centres = normal(6, HIDDEN, seed=seed)
    weight = centres[torch.arange(VOCAB) % 6] * (1 + 0.004 * normal(VOCAB, HIDDEN, seed=seed + 1))
    weight[700:1400] = weight[:700]
    return (0.05 * weight).bfloat16()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["crowded", "rough", "equal"])
def test_the_certified_token_is_the_bf16_heads(kind, seed, device):
    weight = {
        "crowded": crowded(seed),
        "rough": rough_weight(VOCAB, HIDDEN, seed),
        "equal": rough_weight(1, HIDDEN, seed).repeat(VOCAB, 1),
    }[kind].to(device)
    x = normal(40, HIDDEN, seed=seed + 50).to(device)
    # The worst inputs for the bound point along a row's quantization error.
    errors = weight.float() - BlockFp8.quantize(weight).dequantize()
    x[:10] = errors[10:20] * 1000 + 0.1 * weight[10:20]
    x[10] = 0
    x[11:17] *= torch.tensor([2.0**power for power in (-130, -120, -70, 45, 70, 115)], device=device)[:, None]
    x = x.bfloat16()
    head, (approximate, exact) = build("certified_fp8", weight)
    expected, logits = exact.multiply(x).cpu(), head(x).cpu()
    assert expected.isfinite().all()
    assert torch.equal(logits.argmax(1), expected.argmax(1))
    assert torch.equal(logits.amax(1), expected.amax(1))
    if kind == "crowded":  # or the test would pass with no rescoring at all
        assert (approximate.multiply(x).cpu().argmax(1) != expected.argmax(1)).sum() > 20
    if kind == "rough":  # or it would pass by rescoring everything
        assert (logits[20:] == expected[20:]).float().mean() < 0.1
    assert same_bits(head(x[25:26].clone()), logits[25:26])


def test_the_refined_head_scores_its_top_rows_again(device):
    weight, x = (
        (0.05 * normal(VOCAB, HIDDEN)).bfloat16().to(device),
        normal(11, HIDDEN, seed=1).bfloat16().to(device),
    )
    head, (approximate, exact) = build("refined_fp8", weight)
    scores = approximate.multiply(x)
    top = scores.topk(128).indices
    assert same_bits(head(x), scores.scatter(1, top, exact.multiply(x).gather(1, top)))


def test_the_w8a8_head_quantizes_its_input_too(device):
    weight, x = rough_weight(VOCAB, HIDDEN).to(device), normal(11, HIDDEN, seed=1).bfloat16().to(device)
    rows, logits = RowFp8.quantize(weight).dequantize().double(), build("w8a8_fp8", weight)[0](x)
    assert relative_error(logits, BlockFp8.quantize(x).dequantize().double() @ rows.T) < 1e-5
    assert relative_error(logits, x.double() @ rows.T) > 1e-2
