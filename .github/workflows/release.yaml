name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  kind:
    uses: ./.github/workflows/kind.yaml

  publish:
    needs: kind
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      # Such as example.com/team/, with the last slash.
      REGISTRY: ${{ vars.REGISTRY }}
      RELEASE_TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
      - run: make release
      - name: Push the images and the chart
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_TOKEN"
          xargs -n 1 docker push < dist/images.txt
          helm push dist/*.tgz "oci://${REGISTRY}charts"
      - name: Publish the wheels
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$RELEASE_TAG" --generate-notes dist/*.whl dist/*.tgz
