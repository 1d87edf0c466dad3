name: Latest TE and torch

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  rebase:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target:
          - --te latest
          - --repo https://github.com/NVIDIA/TransformerEngine --te main
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable '.[dev]'
      - run: python tools/sync.py ${{ matrix.target }}
      - run: python tools/sync.py --review HEAD >> "$GITHUB_STEP_SUMMARY"
      - run: PYTHONPATH=src python -m pytest -q --numprocesses auto --ignore tests/tooling

  torch:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test test-long

  releases:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test-releases
