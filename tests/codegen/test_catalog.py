import pytest

from sparge_rocm.codegen import _catalog, _sources


def test_every_instance_has_its_own_name_and_a_short_stub():
    specs = _catalog.instances()
    assert len({spec.name for spec in specs}) == len(specs)
    for spec in specs:
        assert spec.name.isidentifier()
        assert len(spec.source.splitlines()) < 40
        assert (_sources.HIP_CSRC / spec.header).is_file()


def test_a_field_filter_spares_instances_without_that_field():
    chosen = _catalog.select(["dtype=bf16", "pv_skip=none,warp", "masked=True"])
    assert {"keybits", "kstats", "attention"} <= {spec.family for spec in chosen}
    assert {getattr(spec, "dtype", "bf16") for spec in chosen} == {"bf16"}
    attention = [spec for spec in chosen if spec.family == "attention"]
    assert {(spec.pv_skip, spec.masked) for spec in attention} == {("none", True), ("warp", True)}


def test_parts_of_names_add_up():
    chosen = _catalog.select(["keybits", "kstats_*_d64"])
    assert {spec.family for spec in chosen} == {"keybits", "kstats"}
    assert {spec.head_dim for spec in chosen if spec.family == "kstats"} == {64}


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        (["dtype=fp64"], "never 'fp64'; use fp16, bf16"),
        (["colour=red"], "no instance has a field 'colour'; use family"),
        (["kstats", "kstast"], "contains 'kstast'"),
        (["family=kstats", "jenga"], "No instance passes all"),
    ],
)
def test_a_filter_that_selects_nothing_is_an_error(filters, message):
    with pytest.raises(ValueError, match=message):
        _catalog.select(filters)
