"""Finds hand-written rollouts: loops in which the model's result decides its next input.

Python code on that way round is the environment. With only tensor operations on it, it is decoding.
"""

from typing import NamedTuple

from stepwatch.analysis.run.roles.flow import Feedback
from stepwatch.analysis.run.roles.statements import Place, Statements, within
from stepwatch.store.rows import ENVIRONMENT, OTHER, ROLLOUT

_CONVERSIONS = (
    "append",
    "item",
    "tolist",
    "numpy",
    "int",
    "float",
    "tensor",
    "as_tensor",
    "from_numpy",
    "cat",
)
_MOSTLY_PLAIN = 0.5  # of a statement's samples, for it to be no part of decoding
_PARTLY_PLAIN = 0.3  # of a helper's samples. A simulator often ends by making tensors


class ClosedLoop(NamedTuple):
    """A rollout in one function, with the phase of each statement that belongs to it."""

    call: Place
    phases: dict[int, int]

    @property
    def has_environment(self) -> bool:
        return ENVIRONMENT in self.phases.values()


def closed_loops(statements: Statements, trains: bool) -> list[ClosedLoop]:
    calls = sorted(statements.calling - statements.training, key=lambda each: each.at)
    found = (_closed_by(call, statements, trains) for call in calls)
    return [each for each in found if each]


def _closed_by(call: Place, statements: Statements, trains: bool) -> ClosedLoop | None:
    flow = call.flow
    calling = within(flow, statements.calling)
    training = within(flow, statements.training)
    feedback = flow.feedback(call.at, {flow.statements[at].receiver for at in calling})
    if not feedback:
        return _in_one_statement(call, statements)
    body, lacks_gradients = feedback.body, statements.lacks_gradients(call)
    # What reaches the loss only as a later call's input, as through a replay buffer, is data.
    inputs = {x for at in calling if at > call.at for x in flow.feeders_of(at)} - calling
    is_trained = not training.isdisjoint(flow.users_of([call.at], body.stop, barriers=inputs))
    is_used = not training.isdisjoint(feedback.consumers)
    closing = [at for at in feedback.carried if at in feedback.consumers]
    if is_trained:  # as in an actor-critic that learns at every step
        closing = [x for x in closing if x < min(training) and x not in feedback.only_mutates]
    may_ignore_the_action = trains and not (is_used or flow.statements[call.at].is_conditional)
    if not (closing or may_ignore_the_action):
        return None

    candidates = [
        x for x in (closing if is_trained else feedback.carried) if x not in calling | training
    ]
    may_use_tensors = lacks_gradients and trains and not is_trained
    stepping = _environment(call, candidates, feedback, statements, may_use_tensors)
    if not (stepping or is_trained):
        stepping = _too_quick_to_sample(call, closing, feedback, statements)
    if is_trained:
        return ClosedLoop(call, dict.fromkeys(stepping, ENVIRONMENT)) if stepping else None
    if not stepping:
        is_decoding = closing and (lacks_gradients or not trains) and training.isdisjoint(body)
        phases = {at: OTHER if _is_python(Place(flow, at), statements) else ROLLOUT for at in body}
        return ClosedLoop(call, phases) if is_decoding else None
    observing = [
        at
        for at in feedback.feeders
        if at not in calling
        and statements.calls_a_helper(place := Place(flow, at))
        and statements.plain_share(place) >= _PARTLY_PLAIN
    ]
    acting = [call.at, *(at for at in feedback.consumers if at < stepping[0])]
    acting += [at for at in feedback.feeders if at in calling]
    phases = dict.fromkeys(() if not training.isdisjoint(body) else body, OTHER)
    phases |= dict.fromkeys((*acting, *(calling & phases.keys())), ROLLOUT)
    stepping += observing + _resets(call, stepping, body, statements)
    return ClosedLoop(call, phases | dict.fromkeys(stepping, ENVIRONMENT))


def _is_python(place: Place, statements: Statements) -> bool:
    return place not in statements.calling and statements.plain_share(place) > _MOSTLY_PLAIN


def _too_quick_to_sample(
    call: Place, closing: list[int], feedback: Feedback, statements: Statements
) -> list[int]:
    """The first call that is given the result as plain numbers, and leads on to the next input."""
    each = call.flow.statements
    reading = [at for at in (call.at, *feedback.consumers) if each[at].reads_values]
    given = {*reading, *call.flow.users_of(reading, feedback.body.stop)}
    places = (Place(call.flow, at) for at in closing if at in given and each[at].last_call)
    found = [
        place.at
        for place in places
        if each[place.at].last_call not in _CONVERSIONS and place not in statements.calling
    ]
    return [] if statements.takes_tokens(call) else found[:1]


def _resets(call: Place, stepping: list[int], body: range, statements: Statements) -> list[int]:
    """The helpers that give an episode's first input, in place of a step."""
    each = call.flow.statements
    receivers = {each[at].receiver for at in stepping} - {0}
    return [
        at
        for at in call.flow.feeders_of(call.at)
        if at not in body
        and (place := Place(call.flow, at)) not in statements.calling | statements.training
        and (each[at].receiver in receivers or statements.plain_share(place) >= _PARTLY_PLAIN)
        and statements.calls_a_helper(place)
    ]


def _environment(
    call: Place,
    candidates: list[int],
    feedback: Feedback,
    statements: Statements,
    may_use_tensors: bool,
) -> list[int]:
    """The statement with most of the Python code, and those that go on from its result."""

    def may_simulate(place: Place) -> bool:
        is_plain = statements.plain_share(place) >= _PARTLY_PLAIN
        if statements.calls_a_helper(place):
            return is_plain or may_use_tensors
        return is_plain and place.at in feedback.consumers

    places = [x for at in candidates if may_simulate(x := Place(call.flow, at))]
    if not places or statements.takes_tokens(call):
        return []
    main = max(places, key=lambda each: (statements.plain[each], each.at))
    # Inline physics is many statements, and a helper before it may only choose the action.
    is_inline = not statements.calls_a_helper(main)
    return [
        x.at for x in places if x.at >= main.at or (is_inline and not statements.calls_a_helper(x))
    ]


def _in_one_statement(call: Place, statements: Statements) -> ClosedLoop | None:
    """As in `state = simulate(policy(state))`. Its samples in the model are told apart later."""
    flow, statement = call.flow, call.flow.statements[call.at]
    loops = flow.loops_around(call.at)
    is_closed = loops and not set(statement.reads).isdisjoint(statement.writes)
    if not is_closed or statements.takes_tokens(call):
        return None
    # In `total += score(model(batch))`, the input comes from elsewhere.
    feeders = (flow.statements[at] for at in flow.feeders_of(call.at) if at in loops[0])
    if any(set(each.reads).isdisjoint(statement.writes) for each in feeders):
        return None
    is_innermost = any(
        flow.statement_at(site.callers[-1][1]) == call.at for site in statements.sites.get(call, ())
    )
    if (
        is_innermost
        and statements.lacks_gradients(call)
        and statements.has_helper_beside_the_model(call)
    ):
        return ClosedLoop(call, {call.at: ENVIRONMENT})
    return None
