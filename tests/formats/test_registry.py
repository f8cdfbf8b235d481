"""What the registry says of each format, against what the format does."""

import subprocess
import sys

import gguf
import pytest
import torch
from support.weights import normal

from gates.formats.registry import (
    BUILT_IN,
    HEAD_ONLY,
    expected_error,
    find_format,
    is_lossless,
    source_digest,
)

WEIGHT, X = normal(256, 512).bfloat16().float(), normal(16, 512, seed=1).float()


def product_error(values):
    return float((X @ (values - WEIGHT).T).norm() / (X @ WEIGHT.T).norm())


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_format_is_as_the_registry_says(name):
    error = product_error(find_format(name).quantize(WEIGHT).dequantize())
    assert (find_format(name).name, source_digest(name)) == (name, None)
    assert is_lossless(name) == (error == 0)
    assert 2 * error < expected_error(name) <= max(4 * error, expected_error("bf16"))


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1"])
def test_a_gguf_type_has_the_tolerance_of_its_own_width(kind):
    stored, label = gguf.GGMLQuantizationType[kind], f"gguf_{kind.lower()}"
    error = product_error(torch.tensor(gguf.dequantize(gguf.quantize(WEIGHT.numpy(), stored), stored)))
    assert 2 * error < expected_error(label) < 4 * error
    assert not is_lossless(label)


@pytest.mark.parametrize("label", [*HEAD_ONLY, "fp8_32x32"])
def test_other_fp8_labels_have_fp8s_tolerance(label):
    assert (expected_error(label), is_lossless(label)) == (expected_error("row_fp8"), False)


@pytest.mark.parametrize("label", ["int8_reordered", "int8_g32_zp_reordered"])
def test_reordered_columns_keep_their_widths_tolerance(label):
    assert expected_error(label) == expected_error("int8") < expected_error("int4_reordered")


def test_a_mix_has_the_errors_of_all_its_parts():
    assert expected_error("nvfp4+row_fp8") == expected_error("nvfp4") + expected_error("row_fp8")
    assert is_lossless("bf16+lossless12")
    assert not is_lossless("bf16+row_fp8")


def test_names_are_checked_without_torch():
    code = (
        "import sys; from gates.formats import registry; from gates.settings.run import Settings; "
        "registry.require_formats(Settings()); registry.weight_formats(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
