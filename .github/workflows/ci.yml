name: Test and release

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.95.0
  RUSTUP_AUTO_INSTALL: "0"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
      - name: Add LLVM's packages, which the kernel programs' linker needs
        run: |
          curl --fail --silent https://apt.llvm.org/llvm-snapshot.gpg.key | sudo tee /etc/apt/trusted.gpg.d/llvm.asc >/dev/null
          echo 'deb https://apt.llvm.org/noble/ llvm-toolchain-noble-22 main' | sudo tee /etc/apt/sources.list.d/llvm.list
      - name: Stand the runner's Chrome in for Chromium, which Ubuntu has only as a snap
        run: command -v chromium || sudo ln -s "$(command -v google-chrome)" /usr/local/bin/chromium
      - run: sudo modprobe --all br_netfilter vxlan
      - uses: actions/cache@v4
        with:
          path: ~/.cache/nettrace
          key: test-${{ hashFiles('Cargo.lock', 'xtask/**') }}
          restore-keys: test-
      - run: bash .ci/run

  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with: {name: linux, path: dist}

  macos:
    runs-on: macos-15
    strategy:
      matrix:
        machine: [aarch64, x86_64]
    env:
      TARGET: ${{ matrix.machine }}-apple-darwin
      NAME: nettrace-macos-${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - run: cargo build --locked --release --package nettrace --target "$TARGET"
      - run: cp "target/$TARGET/release/nettrace" "$NAME"
      - uses: actions/upload-artifact@v4
        with: {name: "${{ env.NAME }}", path: "${{ env.NAME }}"}

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [test, linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - run: sha256sum nettrace-macos-* >>SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes ./*
        env:
          GH_TOKEN: ${{ github.token }}
