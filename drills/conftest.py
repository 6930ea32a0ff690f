from tests.conftest import _no_outside_settings, make_rig, server  # noqa: F401
