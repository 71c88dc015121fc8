from tests.codec.conftest import odd_codec
from tests.engine.conftest import folder, weights

__all__ = ["folder", "odd_codec", "weights"]
