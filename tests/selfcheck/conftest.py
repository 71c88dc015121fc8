from tests.engine.conftest import folder, weights

__all__ = ["folder", "weights"]
