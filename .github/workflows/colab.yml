name: colab

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: colab-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Python and what .ci/colab.txt names are Colab's. All else is the newest that pip finds for them.
  colab:
    name: ${{ matrix.name }} on Colab's versions
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: The quick tests
            command: python -m pytest --numprocesses 2 --dist worksteal
          - name: The tutorials
            command: python tutorials/build.py run --constraints .ci/colab.txt
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
          cache-dependency-path: .ci/colab.txt
      - name: Make room for a CUDA build of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Tests that need a peer skip without it.
      - name: Install
        run: >-
          python -m pip install --constraint .ci/colab.txt
          --editable '.[box2d,dev,envpool,marl,mujoco,offline,onnx,slurm,tensorboard,video,vmas,wandb]'
      - run: ${{ matrix.command }}
