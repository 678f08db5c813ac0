"""Tells cffi how to build the Bloom filter's extension. setup.py runs it."""

import sysconfig
from pathlib import Path

from cffi import FFI

# Free-threaded builds have no stable ABI.
stable = not sysconfig.get_config_var("Py_GIL_DISABLED")
header = Path("native/bloom.h").read_text(encoding="utf-8")

ffi = FFI()
ffi.cdef(header.partition("/* cffi: begin */")[2].partition("/* cffi: end */")[0])
ffi.set_source(
    "tiered._bloom._native",
    '#include "bloom.h"',
    sources=["native/bloom.c", "native/keyed.c"],
    depends=["native/bloom.h", "native/platform.h"],
    include_dirs=["native"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable else [],
    py_limited_api=stable,
)
