# A tag such as v0.1.0 publishes the image, the chart and the manifests. The logic is in scripts/publish.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  # Apart, so that no crate's build script sees a token that can publish.
  build:
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make image-multiarch
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: dist/nodeweir-multiarch.tar
          if-no-files-found: error

  publish:
    needs: build
    # Its image has gh, helm, jq and skopeo.
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      RELEASE_TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: image
          path: dist
      - name: Log in
        run: |
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - name: Push the image and the chart
        run: scripts/publish dist/nodeweir-multiarch.tar "ghcr.io/$GITHUB_REPOSITORY_OWNER" dist/release >dist/notes.md
      - name: Attach the manifests to a release
        run: gh release create "$RELEASE_TAG" --verify-tag --notes-file dist/notes.md dist/release/*
