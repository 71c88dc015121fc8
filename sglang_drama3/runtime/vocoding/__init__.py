"""The vocoder stage: codes to samples for every stream, and reference clips to codes."""
