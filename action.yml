name: oomcheck
description: Fail the build when a PyTorch training job would run out of GPU memory. Needs no GPU.
branding: {icon: cpu, color: red}

inputs:
  configs:
    description: Configs or globs, separated by spaces or lines. A path with a space needs a line of its own.
    default: oomcheck.yaml
  gpu:
    description: A card of `oomcheck gpus`, in place of the configs' own.
    default: ""
  strict:
    description: Fail on `tight` too.
    default: "false"
  allow-doubts:
    description: Pass a job whose check is incomplete as `tight`, where it would fail as `unknown`.
    default: "false"
  baseline:
    description: An earlier JSON report, to show what grew.
    default: ""
  max-growth:
    description: Fail if the peak grew by more than this since the baseline, such as 5% or 200MiB.
    default: ""
  args:
    description: Further flags of `oomcheck run`, separated by spaces.
    default: ""
  install:
    description: Install oomcheck into the job's Python. Set it to false if the job has done so.
    default: "true"

outputs:
  exit-code:
    description: 0 fits or tight, 1 oom, 2 bad input, 3 unknown or in doubt, 4 a fault in oomcheck.
    value: ${{ steps.check.outputs.exit-code }}
  json:
    description: The path of the JSON report, which can be a later run's baseline.
    value: ${{ steps.check.outputs.json }}
  html:
    description: The path of the HTML report.
    value: ${{ steps.check.outputs.html }}

runs:
  using: composite
  steps:
    - name: Install oomcheck
      if: inputs.install == 'true'
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"

    - name: Check GPU memory
      id: check
      shell: bash
      env: # Inputs reach the script as variables, so that the shell never reads them as code.
        CONFIGS: ${{ inputs.configs }}
        GPU: ${{ inputs.gpu }}
        STRICT: ${{ inputs.strict }}
        ALLOW_DOUBTS: ${{ inputs.allow-doubts }}
        BASELINE: ${{ inputs.baseline }}
        MAX_GROWTH: ${{ inputs.max-growth }}
        ARGS: ${{ inputs.args }}
      run: |
        shopt -s globstar 2>/dev/null || true
        configs=()
        while IFS= read -r line; do
          if [[ -e $line ]]; then configs+=("$line"); else configs+=($line); fi
        done <<< "$CONFIGS"

        reports=$(mktemp -d "$RUNNER_TEMP/oomcheck.XXXXXX")
        flags=(--format github --also "markdown=$reports/summary.md")
        flags+=(--also "json=$reports/oomcheck.json" --also "html=$reports/oomcheck.html")
        if [[ $GPU ]]; then flags+=(--gpu "$GPU"); fi
        if [[ $STRICT == true ]]; then flags+=(--strict); fi
        if [[ $ALLOW_DOUBTS == true ]]; then flags+=(--allow-doubts); fi
        if [[ $BASELINE ]]; then flags+=(--baseline "$BASELINE"); fi
        if [[ $MAX_GROWTH ]]; then flags+=(--max-growth "$MAX_GROWTH"); fi

        set -f
        code=0
        oomcheck run "${flags[@]}" $ARGS -- "${configs[@]}" || code=$?

        echo "exit-code=$code" >> "$GITHUB_OUTPUT"
        if [[ -f $reports/summary.md ]]; then cat "$reports/summary.md" >> "$GITHUB_STEP_SUMMARY"; fi
        for kind in json html; do
          if [[ -f $reports/oomcheck.$kind ]]; then echo "$kind=$reports/oomcheck.$kind" >> "$GITHUB_OUTPUT"; fi
        done
        exit "$code"
