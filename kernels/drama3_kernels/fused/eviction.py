"""Lets a kernel stream its weights through the L2 cache without pushing out what will be read next.

Triton 3.8 takes no eviction policy on a descriptor's loads. So a kernel marks itself, and Triton's
hook on the stages of compilation adds the policy to its PTX. Other kernels are left as they are.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from drama3_kernels.launch import INTERPRETED

_MARK = tl.constexpr("mov.u32 $0, 0; // drama3: read once")
_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


@triton.jit
def read_once():
    """What the kernel loads through its last descriptor argument is the first to leave L2."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(_MARK, "=r", [], tl.int32, False, 1)


def with_policy(ptx: str) -> str:
    if _MARK.value.partition(";")[2] not in ptx:
        return ptx
    registers = re.findall(r"\.param \.align 64 \.b8 (\w+)\[128\]", ptx)[-1:]
    for move in (r"mov\.b64", r"cvta\.param\.u64"):  # from the argument to its address
        registers = re.findall(rf"{move}\s+(%\w+), (?:{'|'.join(registers)});", ptx)
    ptx, loads = re.subn(
        rf"(@%\w+ cp\.async\.bulk\.tensor\S+)( \[%\w+\], \[(?:{'|'.join(registers)}), [^;]+);",
        r"{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
        r"\1.L2::cache_hint\2, policy; }",
        ptx,
    )
    if not loads:
        raise RuntimeError(
            f"a kernel calls read_once, but Triton {triton.__version__} gave it no loads through "
            "a descriptor argument in the form that Triton 3.8 does"
        )
    return ptx


def _extend_stages(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
    """Triton also calls it with no arguments, for the keys of its caches on disk and in memory."""
    if stages is not None and "ptx" in stages:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda source, metadata: with_policy(make_ptx(source, metadata))
    return _VERSION, _VERSION


triton.knobs.runtime.add_stages_inspection_hook = _extend_stages
