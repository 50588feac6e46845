name: Windows

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: Cross-build the release binary
    runs-on: ubuntu-24.04
    container: rust:1.95.0-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: scripts/setup.sh windows && scripts/dist.sh dist windows
      - uses: actions/upload-artifact@v7
        with:
          name: fairlead-windows
          path: dist/fairlead.exe

  test:
    name: Unit tests on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2022, windows-2025]
    env:
      RUSTUP_TOOLCHAIN: 1.95.0-x86_64-pc-windows-gnu
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      # The black-box tests need Linux network namespaces.
      - run: cargo test --locked --workspace --lib --bins --no-fail-fast

  # It builds nothing, so no stand-in DLL can come between fairlead.exe and the real one.
  hns:
    name: Real HNS on ${{ matrix.runner }}
    needs: build
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2022, windows-2025]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: fairlead-windows
      - name: Compile a policy
        run: |
          ./fairlead.exe compile -f examples/cluster.yaml -f examples/allow-cidr.yaml --target hns > acls.txt
          grep -F 192.168.0.0/16 acls.txt
      - name: Start HNS
        shell: pwsh
        run: Start-Service hns
      - name: Probe HNS
        run: ./fairlead.exe doctor --hns 2>&1 | tee hns-report.txt
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: hns-report-${{ matrix.runner }}
          path: hns-report.txt
