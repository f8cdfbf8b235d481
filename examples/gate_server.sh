#!/usr/bin/env bash
# A CI step that starts a server on loopback, gates it, and stops it. It exits as `gates` does.
#
#   examples/gate_server.sh ORG/MODEL vllm serve ORG/MODEL-FP8 --max-logprobs 100
#   examples/gate_server.sh ORG/MODEL llama-server -m model-Q8_0.gguf -np 4
#
# GATES_ARGS holds more overrides, such as gate.release.max_mean_kl=0.01.
# Of $OUT, upload result.public.json, summary.md and junit.xml. result.json and report.html hold the text of
# prompts.file and the answers, and so may the server's log, $OUT.log.
set -euo pipefail

model=$1
shift
port=${PORT:-8000}
out=${OUT:-outputs/server}

# Whatever already has the port would be gated in this server's place.
if (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; then
    echo "Port $port is in use. Set PORT to a free one." >&2
    exit 2
fi

mkdir -p "$(dirname "$out")"
"$@" --host 127.0.0.1 --port "$port" >"$out.log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null || true; wait' EXIT

read -ra overrides <<<"${GATES_ARGS:-}"
python -m gates gate=release "model.path=$model" "hydra.run.dir=$out" \
    "policy.server.url=http://127.0.0.1:$port" policy.server.connect_seconds=900 "${overrides[@]}"
