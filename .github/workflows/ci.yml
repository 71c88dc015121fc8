name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Make room for 12 GB of packages
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          enable-cache: false # the packages are larger than a repository's cache
      - run: .ci/run
