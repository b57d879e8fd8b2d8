name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  notes:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: scripts/release-notes "$GITHUB_REF_NAME" > notes.md
      - uses: actions/upload-artifact@v4
        with:
          name: notes
          path: notes.md

  check:
    needs: notes
    uses: ./.github/workflows/ci.yml

  pypi:
    needs: check
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # trusted publishing, so no token is stored
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1

  github:
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file notes/notes.md
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
