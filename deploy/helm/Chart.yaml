apiVersion: v2
name: outlast
description: An LLM server with vLLM's interface that never loses a request
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.23.0-0"
