import os


def require_capability(is_available, description):
    """Skip the test if a capability is missing. In CI, fail it instead."""
    import pytest  # Not at module level: lab workers import this module, and pytest is slow there.

    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")
