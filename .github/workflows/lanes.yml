# The rest of `make test-all`, and Clang with the newest Highway.
name: lanes

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  debian:
    name: ${{ matrix.targets }}
    strategy:
      fail-fast: false
      matrix:
        targets:
          - run
          - test-slow
          - test-peers
          - test-installs
          - test-packages
          - test-portable test-threads
          - test-emulated
          - test-sanitizers fuzz
          - test-sycl test-oclgrind
          - test-newest
          - coverage
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install -y make git
      - uses: actions/checkout@v5
      - name: Let pip clone the checkout, which belongs to another user
        run: git config --global --add safe.directory '*'
      - run: make ${{ matrix.targets }}
