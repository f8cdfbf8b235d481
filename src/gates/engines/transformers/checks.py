"""What this engine cannot do of a policy."""

from gates.common.errors import InputError
from gates.engines.transformers.base import TransformersModel
from gates.formats.registry import AS_STORED
from gates.settings.policy import Policy


def check_policy(policy: Policy, model: TransformersModel) -> None:
    if policy.kernels != "invariant":
        raise InputError(
            f"kernels={policy.kernels} would change nothing: with model.engine=transformers, torch "
            "multiplies on both sides. Remove it, or use model.engine=gates."
        )
    if policy.head == "certified_fp8":
        raise InputError(
            "head=certified_fp8 vouches for the argmax of the project's own bf16 head, which "
            "model.engine=transformers does not run. Use model.engine=gates, or head=refined_fp8."
        )
    if policy.head != AS_STORED and not model.roles.of("head", None):
        raise InputError(
            f"head={policy.head} would change nothing: no weight of {model.name} has the role head. "
            "Set it to bf16."
        )
