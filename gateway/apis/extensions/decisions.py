"""POST /v1/decisions and GET /v1/decisions/presets"""

import asyncio
from functools import partial
from itertools import islice

from backends.base import Event, Score
from gateway.http.replies import Whole
from gateway.http.routing import CurrentAttempt, CurrentSettings, Router
from gateway.inference.decisions.answers import answer
from gateway.inference.decisions.evidence import Evidence, read_evidence
from gateway.inference.decisions.fields import read_fields
from gateway.inference.decisions.planner import Planner
from gateway.inference.decisions.presets import load_presets
from gateway.inference.decisions.questions import Question, read_questions
from gateway.inference.decisions.tree import Forest
from gateway.inference.images.decisions import with_marks
from gateway.inference.images.local import PromptImages
from gateway.inference.local import LocalExecutor
from schemas.common import InputTokensDetails, Timings
from schemas.decisions import (
    Decision,
    DecisionRequest,
    DecisionUsage,
    PresetList,
)

router = Router("any key")


@router.inference("/v1/decisions", "decisions", response_model=Decision)
async def create_decision(body: DecisionRequest, attempt: CurrentAttempt) -> Whole:
    """The probabilities are the model's own, and are not calibrated."""
    executor = await LocalExecutor.admit(attempt, body.model, "generate", body.end_user)
    images, prepare = PromptImages(executor), partial(attempt.prepare, is_simple=False)
    body.input = await with_marks(images, body.input, attempt.prepare)
    evidence, questions = await attempt.prepare(lambda: _read(body), is_simple=False)
    planner = Planner(executor.model, images.tokenize_each, evidence, prepare=prepare)
    forest = await planner.plan(questions)
    # A high temperature would give weight to just those answers that were left unread.
    cutoff = body.cutoff if body.temperature <= 1 else 0
    request = Score(forest.stretches, images=images.all, rivals=forest.rivals, cutoff=cutoff)
    event = await executor.run("generate", request)
    timings = attempt.context.timings()
    return Whole(await attempt.encode(lambda: _reply(body, questions, forest, event, timings)))


@router.get("/v1/decisions/presets")
async def list_presets(settings: CurrentSettings) -> PresetList:
    """Examples for the console. The folder is read at each call."""
    return await asyncio.to_thread(load_presets, settings.preset_folder)


def _read(body: DecisionRequest) -> tuple[Evidence, list[Question]]:
    evidence = read_evidence(body.input)
    if body.schema_ is None:
        return evidence, read_questions(body.questions)
    purpose, questions = read_fields(body.schema_)
    evidence.guidance.extend([purpose] if purpose else [])
    return evidence, questions


def _reply(
    body: DecisionRequest, questions: list[Question], forest: Forest, event: Event, timings: Timings
) -> str:
    totals = iter(forest.totals(event.logprobs))
    answers = [
        answer(each, list(islice(totals, len(each.options))), body.temperature)
        for each in questions
    ]
    tokens = event.usage.prompt_tokens
    cached = InputTokensDetails(cached_tokens=event.usage.cached_tokens)
    return Decision(
        model=body.model,
        answers=[each for each, _ in answers],
        parsed=body.schema_ and {str(each.name): value for each, value in answers},
        usage=DecisionUsage(input_tokens=tokens, input_tokens_details=cached, total_tokens=tokens),
        timings=timings,
    ).model_dump_json()
