"""Corrects the cost model by the time that committed steps took."""

from runtime.phase_flip.cost_model import CostModel
from runtime.phase_flip.costs import StepSize, WorkKind
from runtime.protocol.plan import LandMove
from runtime.scheduler.step import InFlightStep


def learn_from(step: InFlightStep, model: CostModel, page_bytes: int, alone: bool) -> None:
    """`page_bytes` are those that a page's move sends between ranks. A step is `alone` if no other
    is in flight, so that a pipeline's stages took turns."""
    plan = step.plan
    if plan.decodes:
        model.observe_drafts(plan.decodes, plan.drafts, plan.accepted)
    if plan.flip is not None:
        # Pages that left behind a prefill were counted then, but the flip waits for their arrival.
        landed = sum(len(each.stamps) for each in plan.upkeep if isinstance(each, LandMove))
        model.observe_move(sum(plan.moved.values()), step.move_seconds, landed * page_bytes)
    elif plan.times_link:
        model.observe_link(sum(plan.moved.values()), step.move_seconds)
    if not (plan.num_requests and step.phase in model.phases):
        return
    kind: WorkKind = "decode" if plan.num_requests == plan.decodes else "prefill"
    seconds = [each.seconds for each in step.results]
    stages = model.costs().layouts[step.phase].stages if alone else 1
    if not model.wants_step(step.phase, kind, plan.tokens, stages * max(seconds)):
        return
    if kind == "decode":
        typical = plan.flip is None  # the first step of a layout is cold, and more will follow
    else:  # a prompt's logprobs run the output head for each token, which no curve includes
        typical = step.measures_rows and not any(row.targets for row in plan.rows)
    if typical:
        size = StepSize.of(plan.rows, plan.drafts)
        model.observe_step(step.phase, kind, size, seconds, alone)
