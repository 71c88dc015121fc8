"""An SGLang-Omni backend for Fish Audio's Drama 3 text-to-speech model."""

from sglang_drama3 import moved

moved.install()
