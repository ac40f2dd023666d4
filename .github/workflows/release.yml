name: Wheels and manual

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        cuda: ["12.8", "13.0"]
        python: [cp311, cp312, cp313, cp314]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The builder image and torch's CUDA libraries may not fit on a runner as it comes.
      - name: Remove toolchains that the build does not use
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift \
            /opt/hostedtoolcache/CodeQL
          docker image prune --all --force
          df -h /
      - uses: pypa/cibuildwheel@v3.2.1
        env:
          CIBW_BUILD: ${{ matrix.python }}-manylinux_x86_64
          CIBW_MANYLINUX_X86_64_IMAGE: pytorch/manylinux2_28-builder:cuda${{ matrix.cuda }}
          # Or pip would keep the downloaded wheels of torch beside the installed ones.
          CIBW_ENVIRONMENT_PASS_LINUX: PIP_NO_CACHE_DIR
          PIP_NO_CACHE_DIR: "1"
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.python }}-cuda${{ matrix.cuda }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  # These have not run yet. The kernels have been built for Arm and with Clang, but only on Linux.
  macos-wheels:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: pypa/cibuildwheel@v3.2.1
        env:
          CIBW_BUILD: cp3{11,12,13,14}-macosx_arm64
          CIBW_ENVIRONMENT: CPFAST_CUDA=OFF
          CIBW_REPAIR_WHEEL_COMMAND: delocate-wheel --require-archs {delocate_archs} -w {dest_dir} {wheel}
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-macos
          path: wheelhouse/*.whl
          if-no-files-found: error

  manual:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make docs
      - uses: actions/upload-artifact@v5
        with:
          name: manual
          path: build/site
          if-no-files-found: error
