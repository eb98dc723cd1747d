"""Builds the kernels. The package's metadata is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from build_support import extension, toolchain


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(extension.build(), destination)


if toolchain.target() == "cpu":
    setup()
else:
    setup(
        # Outside the package, so that a checkout's Python finds an installed wheel's kernels too.
        ext_modules=[Extension("_grouped_gemm_kernels", sources=[])],
        cmdclass={"build_ext": NinjaBuild},
        setup_requires=toolchain.requirements(),
    )
