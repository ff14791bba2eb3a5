name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  check:
    permissions:
      contents: read
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The builder of deploy/Dockerfile: its glibc goes into the image.
    container: golang:1.26-bookworm
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Install the cross compiler and glibc's fixes
        run: |
          apt-get update
          apt-get install -y --no-install-recommends libc6 libc6-dev gcc-aarch64-linux-gnu libc6-dev-arm64-cross
      - name: make release
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          GOTOOLCHAIN=go$(go list -m -f '{{.GoVersion}}')
          export GOTOOLCHAIN
          make release plugin ARCHES="amd64 arm64"
          (cd dist/plugin && sha256sum -- *) >>dist/release/SHA256SUMS
          mv dist/plugin/* dist/release
      - name: Check that the tag is the chart's version
        run: ls "dist/release/gpugraft-${GITHUB_REF_NAME#v}.tgz"
      - uses: actions/upload-artifact@v6
        with:
          name: release
          path: dist/release
          if-no-files-found: error

  # The only job that can sign or write. It runs none of the repository's code.
  publish:
    needs: [check, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: release
      # It has no major tag for the versions that install cosign 3.
      - uses: sigstore/cosign-installer@6f9f17788090df1f26f669e9d70d6ae9567deba6 # v4.1.2
      - name: Sign the checksums, and verify as a user would
        run: |
          sha256sum --check SHA256SUMS
          cosign sign-blob --yes --bundle SHA256SUMS.sigstore.json SHA256SUMS
          cosign verify-blob --bundle SHA256SUMS.sigstore.json \
            --certificate-identity "$GITHUB_SERVER_URL/$GITHUB_WORKFLOW_REF" \
            --certificate-oidc-issuer https://token.actions.githubusercontent.com SHA256SUMS
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
