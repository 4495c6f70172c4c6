name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  # Once, as the containers that build the wheels have no Node.js.
  web-page:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - run: python3 -m venv .venv && .venv/bin/pip install unearth patch-ng && .venv/bin/python -m buildsystem.web_page
      - uses: actions/upload-artifact@v4
        with:
          name: web-page
          path: vendor/web-page

  wheels:
    needs: web-page
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2022]
        part: [core, cuda, vulkan]
        include:
          - { os: macos-15, part: core } # with Metal built in
    runs-on: ${{ matrix.os }}
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: web-page
          path: vendor/web-page
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      # These programs run in a manylinux container, and those of LunarG's SDK do not.
      - if: matrix.part == 'vulkan'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-root-path: ${{ runner.temp }}/mamba
          environment-name: vulkan
          # Later ones pair a glslang with an optimiser that refuses its output.
          create-args: shaderc=2025.3 libvulkan-headers libvulkan-loader spirv-headers
      - uses: pypa/cibuildwheel@v3.2.1
        with:
          package-dir: ${{ matrix.part == 'core' && '.' || format('plugins/{0}', matrix.part) }}
        env:
          CIBW_ENVIRONMENT_PASS_LINUX: VULKAN_PREFIX
          VULKAN_PREFIX: ${{ runner.temp }}/mamba/envs/vulkan
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.part }}-${{ matrix.os }}
          path: wheelhouse/*.whl

  draft:
    if: github.ref_type == 'tag'
    needs: [sdist, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl dist/*.tar.gz --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
