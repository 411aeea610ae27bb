# A pull request runs its own copy of this file, so nothing in here can keep a fork off your GPU runner.
# The repository's settings do that, under Settings > Actions > General:
#   public repository:   choose "Require approval for all external contributors", and never approve a fork's run
#                        that changes anything under .github/;
#   private repository:  leave "Run workflows from fork pull requests" off.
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
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - run: .ci/run
      # Whoever can read the repository can download this. Weights and inputs stay in .torchqual.
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: report-cpu
          path: |
            reports/latest/qualification.html
            reports/latest/qualification.json

  gpu:
    # Skips a fork's request that leaves this file alone. It is no protection: see the top of the file.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # Naming the device makes a missing GPU an error. Pull requests skip the cold starts, and so use the cache.
      # The cache holds packages with their weights. It stays on this runner, since a fork can read GitHub's.
      - name: Qualify
        env:
          CHECKS: ${{ github.event_name == 'pull_request' && 'not benchmark' || '' }}
        run: |
          make .venv/.installed
          cache="$HOME/.cache/torchqual/$GITHUB_REPOSITORY"
          mkdir -p "$cache" && chmod 700 "$cache"
          .venv/bin/pytest --qualify-device=cuda --qualify-cache="$cache" -m "$CHECKS" \
            --qualify-baseline=reports/gpu/qualification.json
      # Whoever can read the repository can download this. Weights and inputs stay in .torchqual.
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: report-gpu
          path: |
            reports/latest/qualification.html
            reports/latest/qualification.json

  # Require this job for merges: GitHub counts a skipped job as passed, and this one does not.
  gate:
    if: ${{ always() }}
    needs: [cpu, gpu]
    runs-on: ubuntu-latest
    steps:
      - env:
          RESULTS: ${{ needs.cpu.result }} ${{ needs.gpu.result }}
        run: test "$RESULTS" = "success success"
