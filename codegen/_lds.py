"""How much LDS a compute unit has, and how it is shared out."""

LDS_BYTES = {"gfx90a": 64 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}
"""One workgroup may have it all."""

_GRANULES = {"gfx90a": 512, "gfx942": 512, "gfx950": 1280}


def workgroups_that_fit(arch: str, lds_bytes: int) -> int:
    return LDS_BYTES[arch] // (lds_bytes + -lds_bytes % _GRANULES[arch])
