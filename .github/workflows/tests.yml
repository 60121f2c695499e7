name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: Linux, pinned torch, with lint
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: bash .ci/run

  others:
    name: ${{ matrix.os }}, ${{ matrix.torch || 'pinned torch' }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, torch: torch}
          - {os: macos-latest, torch: ""}
          - {os: windows-latest, torch: ""}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Let go of the pins on torch and numba
        if: matrix.torch
        run: sed -i -E '/^(torch|numba|llvmlite|numpy)==/d' constraints.txt
      # Tests that need a peer skip without it.
      - name: Install
        env:
          TORCH: ${{ matrix.torch || 'torch' }}
        run: >-
          python -m pip install --constraint constraints.txt "$TORCH"
          --editable '.[dev,envpool,marl,mujoco,offline,onnx,tensorboard,video,vmas,wandb]'
      - run: python -m pytest --numprocesses 2 --dist loadfile
