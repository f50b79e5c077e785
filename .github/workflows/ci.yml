name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements.lock
      - run: bash .ci/run

  # The end-to-end test, with the server of the official image.
  server:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements.lock
      - run: make setup
      - name: Make tensorflow_model_server start the image
        run: |
          docker pull tensorflow/serving:2.20.0
          mkdir "$RUNNER_TEMP/bin"
          cat > "$RUNNER_TEMP/bin/tensorflow_model_server" <<'SCRIPT'
          #!/bin/sh
          exec docker run --rm --network=host -v /tmp:/tmp:ro --entrypoint=tensorflow_model_server tensorflow/serving:2.20.0 "$@"
          SCRIPT
          chmod +x "$RUNNER_TEMP/bin/tensorflow_model_server"
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - run: .venv/bin/python -m pytest tests/serving/test_server.py
