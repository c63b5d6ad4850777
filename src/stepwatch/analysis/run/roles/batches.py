"""With no loader, all between two backward passes was recorded as forward. This divides it."""

from stepwatch.analysis.run.roles.flow import FunctionFlow
from stepwatch.analysis.run.roles.statements import Place, Statements, within
from stepwatch.store.rows import DATA, OTHER


def around_the_passes(
    flow: FunctionFlow, statements: Statements, collecting: set[Place], trains: bool
) -> dict[int, int]:
    """For a function that runs steps: what only feeds the model is data, and the rest is other."""
    calling, rolling_out = within(flow, statements.calling), within(flow, collecting)
    ends = within(flow, statements.training) if trains else calling
    if not ends or not (trains or flow.loops_around(min(ends))):
        return {}
    passes = {
        at
        for at in calling - rolling_out
        if at in ends or not ends.isdisjoint(flow.users_of([at], max(ends) + 1))
    }
    if not passes:
        return {}
    with_gradients = {at for at in passes if not statements.lacks_gradients(Place(flow, at))}
    inside = range(min(with_gradients or passes), max(ends) + 1)
    feeders = {each for at in passes for each in flow.feeders_of(at)}
    feeders -= flow.users_of(calling | rolling_out, len(flow.statements))
    phases = {}
    for at in set(range(len(flow.statements))) - calling - ends:
        # Between the passes, as where the next batch is fetched ahead, only a helper is no model's.
        if at in feeders and (at not in inside or statements.calls_a_helper(Place(flow, at))):
            phases[at] = DATA
        elif at not in inside:
            phases[at] = OTHER
    return phases
