name: Publish

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash .ci/run
      - run: .venv/bin/python -m build
        env:
          TE_GRAPH_RUNTIME_FILES_URL: ${{ github.server_url }}/${{ github.repository }}/blob/${{ github.ref_name }}
      - name: Check that the tag names the package's version
        run: ls "dist/te_graph_runtime-${GITHUB_REF_NAME#v}.tar.gz"
      - run: .venv/bin/twine check --strict dist/*
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
