"""Calls SGLang-Omni's `launch_server` with our config class, which nothing has registered."""

import argparse

if __name__ == "__main__":
    from sglang_omni.serve import launch_server

    from sglang_drama3.runtime.config import Drama3ServerConfig

    parser = argparse.ArgumentParser()
    for flag in ("--model-path", "--device", "--host", "--port"):
        parser.add_argument(flag)
    flags = parser.parse_args()
    config = Drama3ServerConfig(model_path=flags.model_path, device=flags.device)
    config.api = config.api.model_copy(update={"admin_routes": True})
    config.stage_named("vocoder").process = "vocoder"
    config.stage_named("tts_engine").engine.chunked_prefill_size = 200
    launch_server(config, host=flags.host, port=int(flags.port))
