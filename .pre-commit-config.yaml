# The quick half of .ci/run, with the tools that pyproject.toml pins.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run --no-sync ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: uv run --no-sync ruff format --force-exclude
        language: system
        types: [python]
      - id: lint-imports
        name: imports run one way
        entry: uv run --no-sync lint-imports
        language: system
        files: ^(sglang_drama3/|kernels/|pyproject\.toml$)
        pass_filenames: false
