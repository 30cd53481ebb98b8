apiVersion: v2
name: outlast
description: An LLM server with vLLM's interface that never loses a request
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.23.0-0"
