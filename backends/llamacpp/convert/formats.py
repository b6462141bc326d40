"""The number formats that a conversion can produce."""

from backends.artifacts.checkpoint import Checkpoint
from backends.errors import LoadError

FLOAT_FORMATS = ("f32", "f16", "bf16")
# libllama's others need an importance matrix to be of use.
QUANTIZED_FORMATS = (
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0"),
    *("q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)


def choose_format(checkpoint: Checkpoint, wanted: str | None) -> str:
    if wanted is None:
        # BERT embedders are small, and stored vectors should not depend on a quantiser.
        return "f16" if "bert" in str(checkpoint.config.get("model_type")) else "q8_0"
    known = FLOAT_FORMATS + QUANTIZED_FORMATS
    if wanted.lower() not in known:
        raise LoadError(f"unknown quantisation {wanted!r}; choose from {', '.join(known)}")
    return wanted.lower()
