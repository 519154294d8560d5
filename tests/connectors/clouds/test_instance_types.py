import pytest

from connectors.clouds.instance_types import bundled_rows, known_instance_type


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("p5.48xlarge", ("aws", 8, "nvidia", "H100-80GB")),
        ("ml.g5.12xlarge", ("aws", 4, "nvidia", "A10G")),
        ("ml.p6e-gb200.36xlarge", ("aws", 4, "nvidia", "GB200")),
        ("a2-megagpu-16g", ("gcp", 16, "nvidia", "A100-40GB")),
        ("g4-standard-6", ("gcp", 1, "nvidia", "RTX-PRO-6000")),
        ("standard_nc48ads_a100_v4", ("azure", 2, "nvidia", "A100-PCIE-80GB")),
        ("Standard_ND96isr_MI300X_v5", ("azure", 8, "amd", "MI300X")),
    ],
)
def test_a_type_gives_its_cards(name, expected):
    assert known_instance_type(name)[1:5] == expected


@pytest.mark.parametrize("name", ["n1-standard-8", "m5.large", "ml.m5.large", "ml.", ""])
def test_a_type_that_fixes_no_cards_is_not_known(name):
    assert known_instance_type(name) is None


def test_no_type_is_listed_twice():
    names = [row["name"].lower() for row in bundled_rows("instance_types.csv")]
    assert len(names) == len(set(names))
