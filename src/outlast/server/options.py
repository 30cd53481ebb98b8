"""The server's own options, beside the engine's. Each field is also a flag."""

import json
from dataclasses import dataclass
from typing import Any

from outlast.engine.options import count, ignored, option, refused


@dataclass
class ServerOptions:
    host: str | None = option(None, str, "The address to listen on. Default: this machine only.")
    port: int = option(8000, int, "Default: 8000. With 0 the system picks one.")
    api_key: list[str] | None = option(None, str, "Clients must send one of these. Default: VLLM_API_KEY.", nargs="+")
    root_path: str | None = option(None, str, "The path under which a proxy exposes the server.")
    ssl_keyfile: str | None = option(None, str, "The private key, for HTTPS.")
    ssl_certfile: str | None = option(None, str, "The certificate, for HTTPS.")
    ssl_ca_certs: str | None = option(None, str, "The authorities that clients' certificates are checked against.")
    ssl_cert_reqs: int = option(0, int, "A client's certificate is 0: not asked for, 1: optional, 2: required.")
    ssl_ciphers: str | None = option(None, str, "An OpenSSL cipher list.")
    allowed_origins: list[str] | None = option(None, json.loads, "CORS origins, as a JSON list. Default: none.")
    allowed_methods: list[str] | None = option(None, json.loads, "CORS methods, as a JSON list. Default: all.")
    allowed_headers: list[str] | None = option(None, json.loads, "CORS headers, as a JSON list. Default: all.")
    allow_credentials: bool = option(False, bool, "Allow credentials in CORS requests.")

    lora_modules: list[str] | None = option(None, str, "Adapters to serve as models: name=path, or JSON.", nargs="+")
    chat_template: str | None = option(None, str, "A Jinja file, or the template itself, in place of the model's.")
    trust_request_chat_template: bool = option(False, bool, "Let a request bring its own chat template.")
    tool_call_parser: str | None = option(
        None, str, "hermes, qwen3_xml, llama3_json or mistral. Default: the template's."
    )
    enable_auto_tool_choice: bool = option(True, bool, "Let the model choose whether to call a tool. Default: on.")
    response_role: str = option("assistant", str, "The role of a chat's reply.")
    enable_prompt_tokens_details: bool = option(False, bool, "Report cached tokens in usage.")
    return_tokens_as_token_ids: bool = option(False, bool, "In logprobs, write tokens as token_id:N by default.")

    max_waiting_requests: int = option(2048, count, "Open requests beyond --max-num-seqs. More get 503.")
    max_waiting_bytes: int = option(128 << 20, count, "Bodies of open requests, together. More get 503. Default: 128M.")
    max_body_bytes: int = option(16 << 20, count, "One request's body. Default: 16M.")
    shutdown_timeout: float = option(30, float, "Seconds that open requests get to finish after SIGTERM. Default: 30.")
    uvicorn_log_level: str = option("info", str, "critical, error, warning, info or debug.")
    disable_uvicorn_access_log: bool = option(False, bool, "Do not log a line for each request.")
    disable_page: bool = option(False, bool, "Do not serve the chat page at /.")
    disable_fastapi_docs: bool = option(False, bool, "Do not serve /docs and /openapi.json.")

    prompt_adapters: Any = refused("prompt adapters", nargs="+")
    tool_parser_plugin: str | None = refused("plug-in tool parsers")
    middleware: Any = refused("plug-in middleware", action="append")
    disable_frontend_multiprocessing: bool = ignored(False, bool)
    chat_template_content_format: str = ignored("auto")
    enable_request_id_headers: bool = ignored(False, bool)
    api_server_count: int = ignored(1, int)
    trust_request_mm_kwargs: bool = ignored(False, bool)
