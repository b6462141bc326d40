"""Decodes the sampling fields that several APIs share."""

from gateway.chat.conversation import GenerationSettings
from schemas.sampling import GenerationOptions, SamplingFields

_SAMPLING = SamplingFields.model_fields.keys() - {"max_tokens"}


def decode_settings(body: GenerationOptions, logprobs: int | None) -> GenerationSettings:
    return GenerationSettings(
        sampling={name: value for name in _SAMPLING if (value := getattr(body, name)) is not None},
        max_tokens=body.max_tokens,
        n=body.n,
        seed=body.seed,
        logit_bias=body.logit_bias,
        stop=list(body.stop),
        stop_tokens=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        logprobs=logprobs,
        stream=body.stream,
    )
