"""The engine stage: our hooks into SGLang's scheduler, admission, and the pacing of packets."""
