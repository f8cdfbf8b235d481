"""Each scheme in transformers' own modules, by nearest value in a table. Nothing here comes from `gates`."""

import torch
import transformers

E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nearest(x, table):
    """On a tie, the entry at an even place."""
    size = x.abs().contiguous()
    middles = (table[1:] + table[:-1]) / 2
    low, high = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return table[torch.where(low % 2 == 0, low, high)] * x.sign()


def _in_groups(x, size, round_group):
    return torch.cat([round_group(part, part.abs().amax(-1, keepdim=True)) for part in x.split(size, -1)], -1)


def round_input(x, name, scale=None, group=128):
    x = x.bfloat16().float()
    amax = x.abs().amax(-1, keepdim=True)
    if name in ("fp8_token", "fp8_group"):
        size = group if name == "fp8_group" else x.shape[-1]
        return _in_groups(x, size, lambda part, top: nearest(part / (top / 448), E4M3) * (top / 448))
    if name == "fp8_static":
        return nearest(x / scale, E4M3) * scale
    if name in ("int8_token", "int8_static"):
        scale = scale or amax / 127
        return (x / scale).round().clamp(-128, 127) * scale
    if name == "nvfp4":
        scale = scale or amax / (6 * 448)

        def fp4(part, top):
            step = nearest(top / (6 * torch.as_tensor(scale)), E4M3) * scale
            return nearest((part / step).nan_to_num(), E2M1) * step

        return _in_groups(x, 16, fp4)
    assert name == "bf16"
    return x


def round_inputs(model, *scheme):
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, inputs: round_input(inputs[0], *scheme))


def fp8_attention(q, k, v, scales):
    """Causal, of [1, heads, tokens, dim]. `scales` has those of q, k and v for each KV head."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    steps = torch.tensor(scales).repeat_interleave(group, 1)[..., None, None]
    q, k, v = (nearest(x.bfloat16().float() / s, E4M3) * s for x, s in zip((q, k, v), steps, strict=True))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + torch.full((q.shape[2],) * 2, -torch.inf).triu(1)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (nearest(weights * 256, E4M3) / 256 @ v / weights.sum(-1, keepdim=True)).transpose(1, 2)


def round_cache(model, scales):
    transformers.AttentionInterface.register(
        "fp8_reference", lambda module, q, k, v, *_, **__: (fp8_attention(q, k, v, scales), None)
    )
    model.set_attn_implementation("fp8_reference")
