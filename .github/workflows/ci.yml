name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    # .ci/run compiles the CUDA kernels, and installs Debian packages as root.
    container:
      image: nvidia/cuda:13.0.0-devel-ubuntu24.04
      volumes:
        - /usr/local/lib/android:/unused/android
        - /usr/share/dotnet:/unused/dotnet
    timeout-minutes: 60
    steps:
      - name: Make room on the runner for torch's CUDA libraries
        run: find /unused -mindepth 2 -delete
      - run: apt-get update && apt-get install --yes git python3-dev python3-venv
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .ci/run
