"""MoE layers with DeepSeek's sigmoid router, and with a shared expert that has no gate."""

from dataclasses import dataclass

from outlast.backends.protocol import Array, Experts, Ops, SigmoidRouting
from outlast.backends.weights import Matrix, Vector
from outlast.common import checks
from outlast.common.sizes import ceil_div
from outlast.models.config import Config
from outlast.models.layers.blocks import FeedForward


@dataclass(frozen=True)
class SigmoidMixture:
    router: Matrix
    routing: SigmoidRouting
    experts: Experts
    latent: tuple[Matrix, Matrix] | None = None  # into and out of a narrower space, in which the experts work

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        routes = ops.route_by_sigmoid(ops.linear(x, self.router), self.experts.top_k, self.routing)
        if not self.latent:
            return ops.experts(x, routes, self.experts)
        down, up = self.latent
        return ops.linear(ops.experts(ops.linear(x, down), routes, self.experts), up)


@dataclass(frozen=True)
class WithSharedExpert:
    routed: FeedForward
    shared: FeedForward

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        out = self.routed(ops, x)
        ops.add(out, self.shared(ops, x))
        return out


def routed_expert_counts(config: Config) -> tuple[int, int]:
    """The number of experts in a layer, and the number that each token is routed to, as DeepSeek names them."""
    count = checks.integer("n_routed_experts in config.json", config.size("n_routed_experts"), 1, 4096)
    return count, checks.integer("num_experts_per_tok in config.json", config.size("num_experts_per_tok"), 1, count)


def grouped_routing(config: Config, router: str) -> SigmoidRouting:
    """DeepSeek-V3's routing, which others have taken over with its config entries."""
    for name, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        checks.one_of(f"{name} in config.json", config.get(name) or only, (only,))
    (count, top_k), groups = routed_expert_counts(config), config.size("n_group", 1)
    if groups > 1 and (count % groups or count < 2 * groups):
        checks.refuse("n_group in config.json", f"a divisor of the {count} experts that leaves two to a group", groups)
    least = ceil_div(top_k * groups, count)
    return SigmoidRouting(
        bias=Vector.of(f"{router}.e_score_correction_bias", count),
        renormalizes=bool(config.get("norm_topk_prob")),
        scale=config.number("routed_scaling_factor"),
        groups=groups,
        top_groups=checks.integer("topk_group in config.json", config.size("topk_group", groups), least, groups),
    )
