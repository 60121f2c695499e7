name: benchmarks

on:
  pull_request:
    paths: ["rlkit/**", "benchmarks/**"]

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Compare with the base
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          make .venv/.dev
          set -o pipefail
          make --silent bench-commits BASE="${BASE:0:10}" | tee table.md >> "$GITHUB_STEP_SUMMARY"
      # A fork's token cannot write comments. Its table is in the job's summary.
      - name: Post the table
        if: >-
          !cancelled() && github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: gh pr comment "$NUMBER" --body-file table.md --edit-last --create-if-none
