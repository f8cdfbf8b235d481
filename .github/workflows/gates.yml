# One cell for each policy and device, then one report from all of them. See docs/ci.md.
name: gates

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  # PyPI's torch for Linux brings gigabytes of CUDA libraries.
  CPU_TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  gate:
    name: ${{ matrix.policy }} on ${{ matrix.device }}
    strategy:
      fail-fast: false
      matrix:
        policy: [lossless, certified_head, lossless_certified, block_fp8_all]
        # The cuda cells run once the repository variable GPU_RUNNER holds a runner's label.
        device: ${{ fromJSON(vars.GPU_RUNNER && '["cpu", "cuda"]' || '["cpu"]') }}
        include:
          # A gate that can't reject is broken too.
          - policy: block_fp8_all
            expect: reject
    runs-on: ${{ matrix.device == 'cuda' && vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 45
    outputs:
      count: ${{ steps.cells.outputs.count }}
    env:
      CELL: cells/${{ matrix.policy }}-${{ matrix.device }}
    steps:
      - id: cells
        run: echo "count=${{ strategy.job-total }}" >> "$GITHUB_OUTPUT"
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - run: make install TORCH_INDEX="${{ matrix.device == 'cpu' && env.CPU_TORCH_INDEX || '' }}"
      - name: Gate
        # With device=auto, a GPU cell on a runner that has no GPU would pass on the CPU.
        run: >-
          .venv/bin/gates
          policy=${{ matrix.policy }}
          device=${{ matrix.device }}
          expect=${{ matrix.expect || 'promote' }}
          hydra.run.dir="$CELL"
      - name: Step summary
        if: ${{ !cancelled() }}
        run: cat "$CELL/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: cell-${{ matrix.policy }}-${{ matrix.device }}
          # Never result.json or report.html, which hold the text of prompts.file and the answers.
          path: cells/*/result.public.json
          if-no-files-found: error
          overwrite: true

  merge:
    needs: gate
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - run: make install TORCH_INDEX="$CPU_TORCH_INDEX"
      - uses: actions/download-artifact@v8
        with:
          pattern: cell-*
          path: cells
          merge-multiple: true
      - name: Merge
        run: .venv/bin/gates merge cells/* --count "${{ needs.gate.outputs.count }}" --output merged
      - name: Step summary
        if: ${{ !cancelled() }}
        run: cat merged/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report
          path: merged
          overwrite: true
      - name: Fail with any cell
        # After a re-run, a cell that died still has the artifact of its earlier attempt.
        if: ${{ needs.gate.result != 'success' }}
        run: exit 1
