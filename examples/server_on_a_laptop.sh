#!/bin/sh
# vLLM's own server command, unchanged, and one chat: sh server_on_a_laptop.sh [PORT]
port=${1:-8000}
VLLM_CPU_KVCACHE_SPACE=1 outlast run python3 -m vllm.entrypoints.openai.api_server \
  --model HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port "$port" &
server=$!
trap 'kill $server; wait' EXIT
until curl --silent --fail "127.0.0.1:$port/v1/models" >/dev/null; do kill -0 $server && sleep 1 || exit 1; done
curl --silent "127.0.0.1:$port/v1/chat/completions" -H 'Content-Type: application/json' \
  -d '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}'
