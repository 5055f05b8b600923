"""The chip that the emulated runners and tests/ck run on: `TEST_ARCH`, or else gfx942."""

import dataclasses
import math
import os
import re

from sparge_rocm import emulator
from sparge_rocm.emulator import _device

ARCH = os.environ.get("TEST_ARCH") or "gfx942"


def emulate(**options):
    return emulator.emulate(ARCH, **options)


def emulate_with(controls):
    return _device.emulate_with(dataclasses.replace(controls, arch=ARCH))


def multiply_adds(instructions):
    """Those of the MFMAs among a launch's `instructions`, whichever shapes the chip has."""
    return sum(
        count * math.prod(map(int, shape.groups()))
        for mnemonic, count in instructions.items()
        if (shape := re.match(r"v_mfma\w*?_(\d+)x(\d+)x(\d+)", mnemonic))
    )
