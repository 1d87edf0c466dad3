name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash .ci/run

  oldest-torch:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: make test test-long TORCH=torch==2.8.0

  check:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --editable '.[sync]'
      - name: Summarise the change to the generated runtime
        if: github.event_name == 'pull_request' && matrix.python == '3.12'
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: python tools/sync.py --review "$BASE" >> "$GITHUB_STEP_SUMMARY"
      - run: python tools/sync.py --check
