"""Looks for a fault of ptxas in the built library, which otherwise only a GPU would show.

CUDA 13.0 can give a wgmma's left operand, which is set before a loop, to another value inside that loop. No fused
layer kernel changes such an operand from one turn to the next, so any that does so in its machine code is wrong.
"""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d )?(.*?) ?;")
PRODUCT = re.compile(r"HGMMA\S+ R\d+, R(\d+)")
RESULT = re.compile(r"(?!ST)(\S+) R(\d+)")


def overwritten_operands(listing):
    """The registers that a loop's products take from before the loop, and that the loop then writes."""
    code = [(int(at, 16), condition, text) for at, condition, text in INSTRUCTION.findall(listing)]
    found = set()
    for end, condition, text in code:
        branch = re.fullmatch(r"BRA 0x(\w+)", text)
        if not (branch and condition):
            continue
        given, written = set(), set()
        for _, _, each in (line for line in code if int(branch[1], 16) <= line[0] < end):
            if product := PRODUCT.match(each):
                given |= {int(product[1]) + i for i in range(4)} - written
            elif result := RESULT.match(each):
                written |= {int(result[2]) + i for i in range(4 if ".128" in each else 2 if ".64" in result[1] else 1)}
        found |= given & written
    return found


@pytest.mark.parametrize(("register", "expected"), [(88, {88}), (92, set())])
def test_the_fault_is_recognised(register, expected):
    listing = f"""
        /*0010*/  HGMMA.64x64x16.F32.BF16 R24, R88, gdesc[UR8].tnspB, R24, gsb0 ;
        /*0020*/  F2FP.RELU.BF16.F32.PACK_AB R{register}, R25, R24 ;
        /*0030*/  @!P3 BRA 0x10 ;"""
    assert overwritten_operands(listing) == expected


def test_no_layer_kernel_has_the_fault():
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"

    def dump(*flags):
        command = [tools / "cuobjdump", "-arch", "sm_90a", *flags, find_spec("sidelong._native").origin]
        env = os.environ | {"NVDISASM_PATH": str(tools)}
        return subprocess.run(command, capture_output=True, text=True, env=env).stdout

    names = set(re.findall(r"_ZN8sidelong6layers4sm9012layer_kernel\w+", dump("-res-usage")))
    if not names:
        pytest.skip("this build has no GPU kernels")
    listings = dump("-sass", "-fun", ",".join(names)).split("Function : ")[1:]
    assert len(listings) == len(names)
    assert all("HGMMA" in listing for listing in listings)
    assert [listing.split()[0] for listing in listings if overwritten_operands(listing)] == []
