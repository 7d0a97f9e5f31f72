# Publishes the docs site. In the repository's settings, set Pages > Source to "GitHub Actions".
name: Docs
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
concurrency: pages
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: quarto-dev/quarto-actions/setup@v2
        with:
          version: 1.9.38
      - run: python scripts/test.py --install-only
      - run: .venv/bin/python scripts/docs.py
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _proc/_docs
  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment: github-pages
    steps:
      - uses: actions/deploy-pages@v5
