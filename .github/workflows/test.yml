name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  official-image:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # The release whose behaviour the tests describe. It is neither TensorFlow line's default
      # image, so the tests that leave the server on `auto` stay on the embedded one.
      FINALIZER_TEST_IMAGE: tensorflow/serving:2.19.1
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Podman, for the stand-in image
        run: sudo apt-get update && sudo apt-get install --yes podman runc
      - name: Pull the official image
        run: docker pull "$FINALIZER_TEST_IMAGE"
      - name: Test
        run: scripts/test
      - name: Check models on each TensorFlow line's default image
        run: |
          for line in estimator newest; do
            ".venvs/$line/bin/python" -c \
              'from finalizer.serving.servers import choose_servers; choose_servers("container")'
            FINALIZER_TEST_IMAGE='' ".venvs/$line/bin/python" -m pytest tests/serving -k official_image
          done
