"""The server's own options, beside the engine's. Each field is also a flag."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

from outlast.api.args import EngineArgs
from outlast.api.options import count, nonblank, option, with_vllm_flags
from outlast.common import checks
from outlast.protocols.options import RouteOptions


@dataclass
class ModelOptions(RouteOptions):
    """The options that each of a server's models may have its own values of, as it may of the engine's."""

    lora_modules: list[str] | None = option(None, str, "Adapters to serve as models: name=path, or JSON.", nargs="+")
    enable_prompt_tokens_details: bool = option(False, bool, "Report cached tokens in usage.")


@dataclass
@with_vllm_flags(
    ignored="""
        api_server_count=1 data_parallel_supervisor_port= disable_frontend_multiprocessing
        dp_supervisor_probe_failure_threshold= dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=
        enable_flash_late_interaction endpoint_plugin_stop_timeout= headless_client_handshake_address=
    """,
    refused={
        "copy of the scripts that /docs loads. /openapi.json needs none": "enable_offline_docs",
        "engine that spans machines. --replicas runs copies on a Ray cluster": "headless",
        "gRPC server": "grpc grpc_port=",
        "limit on the number of headers. --h11-max-incomplete-event-size bounds their size": "h11_max_header_count=",
        "plug-in middleware": "middleware=",
        "prompt adapters": "prompt_adapters=...",
        "routes for disaggregated serving": "mm_tensor_refs_config=",
        "way to reload a certificate. Restart the server": "enable_ssl_refresh",
    },
)
class ServerOptions(ModelOptions):
    host: str | None = option(None, nonblank, "The address to listen on. Default: this machine only.")
    port: int = option(8000, int, "Default: 8000. With 0 the system picks one.")
    uds: str | None = option(None, nonblank, "A Unix socket to listen on, in place of the host and the port.")
    api_key: list[str] | None = option(
        None, nonblank, "Clients must send one of these. Default: VLLM_API_KEY.", nargs="+"
    )
    root_path: str | None = option(None, str, "The path under which a proxy exposes the server.")
    ssl_keyfile: str | None = option(None, nonblank, "The private key, for HTTPS.")
    ssl_certfile: str | None = option(None, nonblank, "The certificate, for HTTPS.")
    ssl_ca_certs: str | None = option(None, nonblank, "The authorities that clients' certificates are checked against.")
    ssl_cert_reqs: int = option(0, int, "A client's certificate is 0: not asked for, 1: optional, 2: required.")
    ssl_ciphers: str | None = option(None, nonblank, "An OpenSSL cipher list.")
    allowed_hosts: list[str] | None = option(
        None, nonblank, "The server's public names. Default: local ones on loopback, and any elsewhere.", nargs="+"
    )
    allowed_origins: list[str] | None = option(None, json.loads, "CORS origins, as a JSON list.")
    allowed_methods: list[str] | None = option(None, json.loads, "CORS methods, as a JSON list. Default: all.")
    allowed_headers: list[str] | None = option(None, json.loads, "CORS headers, as a JSON list. Default: all.")
    allow_credentials: bool = option(False, bool, "Allow credentials in CORS requests.")

    enable_request_id_headers: bool = option(False, bool, "Return X-Request-Id: the client's, or a new one.")
    enable_tokenizer_info_endpoint: bool = option(True, bool, "Serve /tokenizer_info. Default: on.")

    memory_budget_bytes: int | None = option(
        None, count, "The memory that several models share. Default: 80%% of what is available."
    )
    max_load_wait: float = option(300, float, "Seconds that a request waits for its model's turn. Default: 300.")

    max_stored_bytes: int | None = option(
        None, count, "The size of stored responses, files and batches. Default: 10G in --state-dir, or 256M of memory."
    )
    retention_days: float = option(30, float, "How long stored responses, files and batches are kept. Default: 30.")

    max_waiting_requests: int = option(2048, count, "Open requests beyond --max-num-seqs. More get 503.")
    max_num_queued_reqs: int | None = option(None, count, "Total open requests, in place of --max-waiting-requests.")
    max_waiting_bytes: int = option(128 << 20, count, "Total bytes of open requests. More get 503. Default: 128M.")
    max_body_bytes: int = option(16 << 20, count, "The size limit of a request's body. Default: 16M.")
    h11_max_incomplete_event_size: int = option(256 << 10, count, "The size limit of headers. Default: 256K.")
    shutdown_timeout: float = option(30, float, "Seconds that open requests get to finish after SIGTERM. Default: 30.")
    uvicorn_log_level: str = option("info", str, "critical, error, warning, info or debug.")
    disable_uvicorn_access_log: bool = option(False, bool, "Do not log a line for each request.")
    disable_access_log_for_endpoints: str = option("", str, "Paths not to log, such as /health,/metrics.")
    disable_page: bool = option(False, bool, "Do not serve the chat page at /.")
    disable_fastapi_docs: bool = option(False, bool, "Do not serve /docs and /openapi.json.")

    @property
    def body_limit(self) -> int:
        return min(self.max_body_bytes, self.max_waiting_bytes)


class Listed(NamedTuple):
    """A model as the operator has listed it."""

    args: EngineArgs
    options: ModelOptions

    @classmethod
    def of(cls, args: EngineArgs, options: ModelOptions) -> "Listed":
        return cls(replace(args, enable_lora=args.enable_lora or bool(options.lora_modules)), options)

    @property
    def adapters(self) -> list[tuple[str, str]]:
        """The name and the path of each."""
        return list(map(_parse_module, self.options.lora_modules or ()))

    @property
    def names(self) -> list[str]:
        names = self.args.served_model_name
        return [names] if isinstance(names, str) else names or [self.args.model]


def _parse_module(text: str) -> tuple[str, str]:
    """Parses one value of --lora-modules into a name and a path."""
    try:
        fields = (
            json.loads(text)
            if text.lstrip().startswith("{")
            else dict(zip(("name", "path"), text.split("=", 1), strict=True))
        )
        return checks.text("name", fields["name"]), checks.text("path", fields["path"])
    except (ValueError, KeyError):
        checks.refuse("lora_modules", 'name=path or {"name": ..., "path": ...}', text)
