name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: [lint, numpy, torch, cupy, jax, strict, package]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python -m pip install nox
      - run: python -m nox -s ${{ matrix.session }}
