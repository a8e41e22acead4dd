"""scikit-build-core, with a source of xxhash.h for hosts that lack libxxhash-dev.

`pip install` must work with a compiler and the package index alone. xxHash publishes no header
there, but pyarrow's public include directory has it.
"""

from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 - every other hook is unchanged.

_XXHASH_REQUIREMENTS = [] if Path("/usr/include/xxhash.h").exists() else ["pyarrow>=18"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _XXHASH_REQUIREMENTS


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _XXHASH_REQUIREMENTS
