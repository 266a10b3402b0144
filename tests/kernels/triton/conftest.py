from tests.backends.conftest import on

__all__ = ["on"]
