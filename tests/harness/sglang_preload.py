"""Imports SGLang in the fork server, and makes SGLang fork its workers so that they inherit it."""

import importlib
import multiprocessing

from harness.sglang_cpu import install_shim

install_shim()
for name in ("entrypoints.http_server", "managers.scheduler", "models.registry"):
    importlib.import_module(f"sglang.srt.{name}")
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda *arguments, **keywords: None  # SGLang selects "spawn".
