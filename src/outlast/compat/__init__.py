"""What `outlast run` puts on a command's paths: `site` holds the `vllm` package, `bin` its executable."""
