name: test

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10" }
          - { os: windows-2025, python: "3.12" }
          - { os: macos-15, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      CMAKE_ARGS: -DLLAMAHYBRID_WEB_PAGE=OFF
      CMAKE_GENERATOR: Ninja
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - name: Take MSVC, not the runner's MinGW
        if: runner.os == 'Windows'
        run: Add-Content $env:GITHUB_ENV "CC=cl", "CXX=cl"
      - run: python -m pip install --verbose --editable ".[dev]"
      # These tests download no model, and need nothing that only one system has.
      - run: python -m pytest "@tests/quick.txt"
        env:
          GGML_METAL_DEVICES: 0 # Metal is compiled, and the tests expect the CPU's rounding
