"""`outlast serve --replicas N`: the usual server, with its sequences computed on Ray Serve."""

import contextlib
import functools
import logging
import socket
from collections.abc import Iterator
from typing import Any

from outlast.api.args import EngineArgs
from outlast.api.resolving import settings
from outlast.cluster.options import ClusterOptions
from outlast.cluster.plan import Plan, planned
from outlast.common import machine
from outlast.common.errors import EngineDeadError, InvalidInputError
from outlast.common.logs import configure_logging, logger
from outlast.engine.core import Engine

_HEALTH_PERIOD_S, _HEALTH_TIMEOUT_S = 2, 10  # three misses in a row replace a replica
_ROUTER = "outlast.cluster.router.PrefixRouter"
_MAX_ONGOING = 1 << 20  # the journal bounds what is sent


@contextlib.contextmanager
def engine_on_replicas(options: ClusterOptions, port: int, args: EngineArgs) -> Iterator[Engine]:
    configure_logging()
    name = f"outlast-{socket.gethostname()}-{port}"  # stable, so that a restart replaces a killed server's replicas
    with _claimed(name, port), planned(options, args) as plan:
        resolved = settings.resolve(args, plan.backend)
        with _deployed(plan.pinned_to(resolved), name) as handle:
            from outlast.cluster.replicas import Replicas

            reports = handle.broadcast("report").results()
            logger.info("Ready: %d replicas, with %d cores each.", plan.replicas, plan.cores)
            with Engine(resolved, functools.partial(Replicas, handle, reports)) as engine:
                yield engine


def _claimed(name: str, port: int) -> contextlib.AbstractContextManager[object]:
    """Locks the deployment's name. Two loading servers can bind one port, and the loser would delete the replicas."""
    try:
        return machine.claim(name)
    except OSError:
        raise InvalidInputError(f"Another server with replicas has port {port}.", "port") from None


@contextlib.contextmanager
def _deployed(plan: Plan, name: str) -> Iterator[Any]:
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from outlast.cluster.replica import Replica
    from outlast.cluster.replicas import last_line

    logging.getLogger("ray.serve").disabled = True
    deployment = serve.deployment(
        Replica,
        num_replicas=plan.replicas,
        ray_actor_options=plan.resources,
        max_ongoing_requests=_MAX_ONGOING,
        request_router_config=RequestRouterConfig.model_validate({"request_router_class": _ROUTER}),
        health_check_period_s=_HEALTH_PERIOD_S,
        health_check_timeout_s=_HEALTH_TIMEOUT_S,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,  # a replica's sequences resume elsewhere
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False, "log_level": "ERROR"},
    )
    serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    logger.info("Starting %d replicas.", plan.replicas)
    try:
        try:
            handle = serve.run(deployment.bind(plan), name=name, route_prefix=None)
        except RuntimeError as error:
            status = serve.status().applications.get(name)
            causes = [each.message for each in status.deployments.values() if each.message] if status else []
            raise EngineDeadError(f"The replicas cannot start: {last_line(next(iter(causes), error))}") from error
        yield handle
    finally:
        serve.delete(name)
