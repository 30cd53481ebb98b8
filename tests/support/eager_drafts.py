"""Makes a real worker draft whenever it can. A tiny draft model saves no time, so the policy would soon drop it."""

VARIABLE = "OUTLAST_TEST_EAGER_DRAFTS"


def install():
    from outlast.worker.speculation.policy import Policy

    Policy.least_chance = lambda self, sequences: 0.02
    Policy.is_pass_worthwhile = lambda self, sequences, chances: any(chances)
