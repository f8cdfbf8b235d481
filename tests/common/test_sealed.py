import pytest

from gates.common.files import read_sealed, write_sealed


def test_a_value_comes_back_only_under_its_key(tmp_path):
    assert read_sealed(tmp_path / "kept", "key") is None
    write_sealed(tmp_path / "kept", "key", {10: [1], 9: "\ud800"})
    assert read_sealed(tmp_path / "kept", "key") == {"10": [1], "9": "\ud800"}
    assert read_sealed(tmp_path / "kept", "another") is None


@pytest.mark.parametrize(
    "damage", [lambda text: text.replace("reject", "promote"), lambda text: text[:-1], lambda text: "[]"]
)
def test_a_damaged_file_gives_nothing(tmp_path, damage):
    path = tmp_path / "kept"
    write_sealed(path, "key", "reject")
    path.write_text(damage(path.read_text()))
    assert read_sealed(path, "key") is None
