"""What pyproject.toml cannot say: the cffi extension, and that one wheel serves 3.11 and later."""

import sysconfig

from setuptools import setup

stable = not sysconfig.get_config_var("Py_GIL_DISABLED")
setup(
    cffi_modules=["native/build.py:ffi"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable else {},
)
