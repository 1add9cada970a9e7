# The same make targets as on a developer's machine. GitHub sets CI, so warnings and skipped tests
# are errors.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: ${{ matrix.image }} on ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        image: ["debian:12", "fedora:43"]
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    timeout-minutes: 90
    steps:
      - name: Install make and git
        run: |
          if command -v dnf; then dnf install -y make git; exit; fi
          apt-get update && apt-get install -y make git
      - uses: actions/checkout@v5
      - run: make test
      - run: make test-plugins

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test
      - name: MLX, on the CPU and on Metal, and the Metal atomics
        run: make test-plugins

  lint:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install -y make git
      - uses: actions/checkout@v5
      - run: make lint

  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: docker://rhysd/actionlint:1.7.12
