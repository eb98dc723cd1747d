name: Wheels
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  dist:
    runs-on: ubuntu-latest
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - run: python${{ matrix.python }} -m venv .venv
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist
