"""Instructions and operands, parsed from the text that llvm-objdump prints."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache

VCC = 106
M0 = 124
EXEC = 126
SCC = 128  # This and the next are not SGPRs in hardware, but are stored after them.
MODE = 129
SCALAR_REGISTERS = 130

# The flat addresses at which LDS and scratch appear. No host address is this high.
LDS_APERTURE = 1 << 56
SCRATCH_APERTURE = 2 << 56

_NAMED_REGISTERS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "src_scc": (SCC, 1),
}
_NAMED_CONSTANTS = {"off": 0, "src_shared_base": LDS_APERTURE, "src_private_base": SCRATCH_APERTURE}
_LANE_SWAPS = {0x7E00B300: 16, 0x7E00B500: 32}  # Their VOP1 encodings, without the two VGPRs
_LINE = re.compile(r"^\s+(\S.*?)\s*// ([0-9A-F]+): ((?:[0-9A-F]{8} ?)+)", re.MULTILINE)
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_MODIFIER = re.compile(r"([a-z_0-9]+):(.*)|(\w+cnt|hwreg|gpr_idx)\((.*)\)")
_FLAG = re.compile(r"offen|idxen|lds|gds|glc|sc[01]|nt|clamp|row_(half_)?mirror")
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")


class Category(Enum):
    """The part of a compute unit that an instruction occupies."""

    MFMA = "MFMA"
    VECTOR = "vector"
    LDS = "LDS"
    MEMORY = "memory"
    BARRIER = "barrier"
    SCALAR = "scalar, wait"


def category_of(mnemonic: str) -> Category:
    if mnemonic.startswith("v_"):
        return Category.MFMA if mnemonic.startswith("v_mfma") else Category.VECTOR
    if mnemonic.startswith("s_"):
        return Category.BARRIER if mnemonic == "s_barrier" else Category.SCALAR
    return Category.LDS if mnemonic.startswith("ds_") else Category.MEMORY


@dataclass(frozen=True)
class Operand:
    """A run of registers in file "s", "v" or "a", or a constant if `file` is empty."""

    text: str
    file: str = ""
    first: int = 0
    count: int = 0
    value: int | float = 0
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    @property
    def is_vector(self) -> bool:
        return self.file in ("v", "a")

    @property
    def is_off(self) -> bool:
        return self.text == "off"


@dataclass(frozen=True, eq=False)
class Instruction:
    """One line of disassembly. `address` is relative to the code object, as objdump prints it."""

    address: int
    text: str
    words: tuple[int, ...]

    @cached_property
    def mnemonic(self) -> str:
        """The opcode without its encoding suffix."""
        return re.sub(r"_(e32|e64|sdwa|dpp)$", "", self.text.split()[0])

    @cached_property
    def encoding(self) -> str:
        """One of "e32", "e64", "sdwa", "dpp", or empty."""
        return self.text.split()[0][len(self.mnemonic) + 1 :]

    @cached_property
    def category(self) -> Category:
        return category_of(self.mnemonic)

    @cached_property
    def end(self) -> int:
        return self.address + 4 * len(self.words)

    def arguments(self) -> tuple[list[Operand], dict[str, str]]:
        """The operands, and the modifiers by name. A flag's value is empty."""
        operands: list[Operand] = []
        modifiers: dict[str, str] = {}
        if "branch" in self.mnemonic:  # Its target may be printed as a label: read `words`.
            return operands, modifiers
        for token in _TOKEN.findall(self.text)[1:]:
            if match := _MODIFIER.fullmatch(token):
                modifiers[match[1] or match[3]] = match[2] or match[4]
            elif _FLAG.fullmatch(token):
                modifiers[token] = ""
            else:
                operands.append(parse_operand(token))
        return operands, modifiers


def read_instructions(listing_from: Callable[[int], str]) -> dict[int, Instruction]:
    """By address. `listing_from` gives `llvm-objdump -d`'s listing from an address on."""
    instructions: dict[int, Instruction] = {}
    lines = iter(_LINE.findall(listing_from(0)))
    while line := next(lines, None):
        text, address, words = line[0], int(line[1], 16), [int(x, 16) for x in line[2].split()]
        # LLVM 20 misreads a swap of lanes into v209 or above. For v255 it takes the next word too.
        if width := _LANE_SWAPS.get(words[0] & 0xFE01FF00):
            text = f"v_permlane{width}_swap_b32_e32 v{words[0] >> 17 & 255}, v{words[0] & 255}"
            if len(words) > 1:
                words, lines = words[:1], iter(_LINE.findall(listing_from(address + 4)))
        instructions[address] = Instruction(address, text, tuple(words))
    return instructions


@lru_cache(maxsize=4096)
def parse_operand(text: str) -> Operand:
    text, sign_extend = _unwrap(text, r"sext\((.*)\)")
    text, negate = _unwrap(text, r"-([a-z|].*)|neg\((.*)\)")
    text, absolute = _unwrap(text, r"\|(.*)\|")
    file, first, count = "", 0, 0
    value: int | float = 0
    if match := _REGISTER.fullmatch(text):
        file, first = match[1], int(match[2] or match[3])
        count = int(match[4] or first) - first + 1
    elif text in _NAMED_REGISTERS:
        file, (first, count) = "s", _NAMED_REGISTERS[text]
    elif text in _NAMED_CONSTANTS:
        value = _NAMED_CONSTANTS[text]
    elif re.fullmatch(r"-?\d+\.\d+", text):
        value = float(text)
    elif re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        value = int(text, 0)
    else:
        raise NotImplementedError(f"unknown operand or modifier {text!r}")
    return Operand(text, file, first, count, value, negate, absolute, sign_extend)


def _unwrap(text: str, pattern: str) -> tuple[str, bool]:
    match = re.fullmatch(pattern, text)
    return (match[match.lastindex or 0], True) if match else (text, False)
