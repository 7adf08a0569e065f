# Written by: envbuilder matrix ci github --source . --require compiled
name: "Matrix"

# No pull request starts this, so a fork's code reaches neither the secrets nor the runners.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow_ref }}

defaults:
  run:
    shell: bash

env:
  ENVBUILDER_CACHE_DIR: ${{ github.workspace }}/envbuilder-ci/cache

jobs:
  plan:
    runs-on: ${{ fromJSON(vars.ENVBUILDER_CPU_RUNNER || '["ubuntu-latest"]') }}
    timeout-minutes: 15
    outputs:
      rows: ${{ steps.list.outputs.rows }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - name: Install envbuilder
        run: |
          uv run --no-project --managed-python --python 3.12 python -m venv --clear envbuilder-ci/venv
          envbuilder-ci/venv/bin/pip install --quiet .
          echo "$PWD/envbuilder-ci/venv/bin" >>"$GITHUB_PATH"
      - name: List the rows
        id: list
        run: |
          rows=$(envbuilder matrix list --format github)
          echo "rows=$rows" >>"$GITHUB_OUTPUT"

  build:
    name: build ${{ matrix.id }}
    needs: plan
    runs-on: ${{ fromJSON(vars.ENVBUILDER_CPU_RUNNER || '["ubuntu-latest"]') }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.rows) }}
    env:
      ROW: ${{ matrix.id }}
      TARGETS: ${{ matrix.gpus }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - name: Install envbuilder
        run: |
          uv run --no-project --managed-python --python 3.12 python -m venv --clear envbuilder-ci/venv
          envbuilder-ci/venv/bin/pip install --quiet .
          echo "$PWD/envbuilder-ci/venv/bin" >>"$GITHUB_PATH"
      - name: Lock
        id: lock
        run: |
          out="envbuilder-ci/results/$ROW/build"
          mkdir -p "$out"
          envbuilder lock --id "$ROW" --gpu "$TARGETS" --out "$out" --json >"$out/make.json"
          digest=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["lock_digest"])' <"$out/make.json")
          echo "digest=$digest" >>"$GITHUB_OUTPUT"
      # An older lock's entry is worth restoring: most changes leave the compiled ops as they are.
      - uses: actions/cache@v5
        with:
          path: envbuilder-ci/cache/built-wheels
          key: envbuilder/${{ matrix.id }}/${{ steps.lock.outputs.digest }}
          restore-keys: envbuilder/${{ matrix.id }}/
      - name: Build, compile and check
        run: |
          out="envbuilder-ci/results/$ROW/build"
          mkdir -p "$out"
          envbuilder make --id "$ROW" --gpu "$TARGETS" --out "$out" \
            --require compiled --json >"$out/make.json"
      - name: Delete the environment
        if: always()
        run: rm -rf envbuilder-ci/results/*/*/env envbuilder-ci/results/*/*/.envbuilder
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: result-build-${{ matrix.id }}
          path: |
            envbuilder-ci/results
          overwrite: true
          retention-days: 14

  publish:
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ${{ fromJSON(vars.ENVBUILDER_CPU_RUNNER || '["ubuntu-latest"]') }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - name: Install envbuilder
        run: |
          uv run --no-project --managed-python --python 3.12 python -m venv --clear envbuilder-ci/venv
          envbuilder-ci/venv/bin/pip install --quiet .
          echo "$PWD/envbuilder-ci/venv/bin" >>"$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          pattern: result-*
          merge-multiple: true
          path: envbuilder-ci/results
      - name: Gather the locks and certificates that passed
        run: |
          mkdir -p envbuilder-ci/results envbuilder-ci/passed
          rows=$(envbuilder matrix list --passed envbuilder-ci/results --require compiled --format ids)
          for row in $rows; do
            mkdir "envbuilder-ci/passed/$row"
            for file in conda-lock.yml certificate.json; do
              cp "envbuilder-ci/results/$row/build/$file" "envbuilder-ci/passed/$row/"
            done
          done
      - uses: actions/upload-artifact@v7
        with:
          name: passed
          path: envbuilder-ci/passed
          overwrite: true

  report:
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ${{ fromJSON(vars.ENVBUILDER_CPU_RUNNER || '["ubuntu-latest"]') }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - name: Install envbuilder
        run: |
          uv run --no-project --managed-python --python 3.12 python -m venv --clear envbuilder-ci/venv
          envbuilder-ci/venv/bin/pip install --quiet .
          echo "$PWD/envbuilder-ci/venv/bin" >>"$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          pattern: result-*
          merge-multiple: true
          path: envbuilder-ci/results
      - uses: actions/cache/restore@v5
        with:
          path: envbuilder-ci/last
          key: envbuilder-report/64ebd267/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: envbuilder-report/64ebd267/
      - name: Report, and compare with the last run
        run: |
          mkdir -p envbuilder-ci/results
          envbuilder matrix list --json >envbuilder-ci/plan.json
          set --
          if [ -f envbuilder-ci/last/report.json ]; then set -- --baseline envbuilder-ci/last/report.json; fi
          status=0
          envbuilder matrix report envbuilder-ci/results --plan envbuilder-ci/plan.json "$@" \
            --require compiled --out envbuilder-ci/report || status=$?
          mkdir -p envbuilder-ci/last
          cp envbuilder-ci/report/report.json envbuilder-ci/last/
          exit "$status"
      - uses: actions/cache/save@v5
        if: ${{ !cancelled() }}
        with:
          path: envbuilder-ci/last
          key: envbuilder-report/64ebd267/${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report
          path: envbuilder-ci/report
          overwrite: true
