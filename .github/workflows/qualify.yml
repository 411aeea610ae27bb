name: qualify

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-cpu
          path: reports/latest

  gpu:
    # A fork's code does not run on our own machine.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # Entries are keyed by their content, so an older cache is safe to start from.
      - uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/compile-cache
          key: compile-${{ github.sha }}
          restore-keys: compile-
      # Naming the device makes a missing GPU an error. Pull requests skip the cold starts, and so use the cache.
      - name: Qualify
        env:
          CHECKS: ${{ github.event_name == 'pull_request' && 'not benchmark' || '' }}
        run: |
          make .venv/.installed
          .venv/bin/pytest --qualify-device cuda --qualify-cache="$RUNNER_TEMP/compile-cache" \
            -m "$CHECKS" --junitxml reports/latest/junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-gpu
          path: reports/latest

  # Require this job for merges: GitHub counts a skipped job as passed, and this one does not.
  gate:
    if: ${{ always() }}
    needs: [cpu, gpu]
    runs-on: ubuntu-latest
    steps:
      - env:
          RESULTS: ${{ needs.cpu.result }} ${{ needs.gpu.result }}
        run: test "$RESULTS" = "success success"
