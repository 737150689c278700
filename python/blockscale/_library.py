"""Loads the compiled library. python/binding defines its functions."""

from pathlib import Path
from typing import Any

import tvm_ffi

library: Any = tvm_ffi.load_module(Path(__file__).with_name("libblockscale_python.so"))
