# Drama 3 on one B300 (288 GB). Sized by arithmetic: it has not been run on that card.
# Run `sglang-drama3 verify` and `sglang-drama3 tune` there first.
config_cls: Drama3ServerConfig
model_path: fishaudio/drama-3

stages:
  tts_engine:
    gpu: 0
    engine:
      max_running_requests: 384  # 16 GB of DeltaNet state
      max_total_tokens: 2000000  # 94 GB of KV rows
    factory:
      snapshots: 2048  # 69 GB: one for each cached voice or script
  vocoder:
    gpu: 0
    process: pipeline
