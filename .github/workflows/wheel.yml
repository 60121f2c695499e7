name: wheel

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: wheel-${{ github.ref }}
  cancel-in-progress: true

jobs:
  wheel:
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
      - name: Make room for fresh environments, each with a CUDA build of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test-wheel wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist
