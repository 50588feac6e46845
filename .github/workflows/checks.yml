name: Checks

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 5 * * 1" # Advisories appear without a push.
  workflow_call:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  make:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint quick, audit]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: make ${{ matrix.targets }}

  # The tests run in a Debian container on the runner's kernel, because the virtual machine boots Debian's
  # kernel package and the Linux image is made of Debian's packages. Ubuntu's archive has neither.
  test:
    name: make test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # The kernel loads the other modules on demand.
      - run: sudo modprobe br_netfilter
      - name: Run the tests
        run: |
          docker run --rm --init --privileged --volume "$PWD:/src" --workdir /src --env CARGO_INCREMENTAL=0 \
            "rust:$RUSTUP_TOOLCHAIN-bookworm" \
            sh -ec 'git config --global --add safe.directory /src; make test' 2>&1 | tee "$RUNNER_TEMP/test.log"
      # A hosted runner has only cgroup v2, and lacks the other projects' test data.
      - name: Fail if a test was skipped for any other reason
        run: |
          awk '/SKIPPED / && !/a real node needs cgroup v1|no upstream data/ { print; failed = 1 } END { exit failed }' \
            "$RUNNER_TEMP/test.log"
