"""A loop that waits for its simulator."""

from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import MOSTLY_BLOCKED, Ledger
from stepwatch.analysis.run.rollouts import environment_of
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import ENVIRONMENT
from stepwatch.system.units import counted, duration

_WORTH_A_PROCESS_S = 300e-6  # for one step. Passing it to a process and back costs about a third


def detect(ledger: Ledger) -> Iterator[Cause]:
    total_s, samples = ledger.phase_cost_s(ENVIRONMENT), ledger.samples
    environment = environment_of([ledger.data.source])
    if total_s < ledger.floor_s or not environment:
        return
    stepping = samples.in_phases(ENVIRONMENT)
    culprit = find_culprit(samples, stepping)
    is_blocked = (samples.blocked_share(stepping) or 0) > MOSTLY_BLOCKED
    in_processes = samples.is_mostly(stepping, samples.where(_talks_to_a_process))
    is_sb3 = samples.is_mostly(stepping, samples.where(_is_under_sb3))
    ledger.take_phase(ENVIRONMENT)

    at_once, steps = environment.at_once or 1, environment.steps
    evidence = f"The environment takes {duration(total_s)}"
    if steps:
        evidence += f" for {counted(steps, 'step')}, {duration(total_s / steps)} each"
    evidence += f", {at_once:,.0f} at a time" * (at_once > 1)
    if in_processes:
        evidence += ", in other processes."
    else:
        evidence += f", {'waiting' if is_blocked else 'computing'}."
        evidence += f" {culprit.with_its_share}.{culprit.on_its_calls}" if culprit else ""

    is_quick = bool(steps and total_s / steps < _WORTH_A_PROCESS_S)
    cheaper = edit("Make its step cheaper, as by computing on arrays and not in Python loops")
    in_turn = "DummyVecEnv" if is_sb3 else "SyncVectorEnv"
    advice: Advice
    if in_processes and is_quick:
        words = "Steps this quick may cost less than passing them on. Try {value} in its place."
        advice = [option("vector_env", None, in_turn, words)]
    elif in_processes:
        words = "If a step takes under 0.1 ms by itself, {value} is faster than processes."
        advice = [cheaper, ". ", option("vector_env", None, in_turn, words)]
    elif is_quick and not is_blocked:
        batched = edit("use one that steps many copies in each call, as EnvPool's do.")
        advice = [cheaper, ", or ", batched]
    else:
        kind = "SubprocVecEnv" if is_sb3 else "AsyncVectorEnv"
        words = "step several copies at once in processes, as {value} does"
        parallel = (
            option("vector_env", None, kind, words) if steps else edit(words.format(value=kind))
        )
        same = ", with as many steps between updates as now." if at_once <= 1 else "."
        advice = [edit("Remove its wait") if is_blocked else cheaper, ", or ", parallel, same]
    yield Cause(where_of(culprit), ledger.share(total_s), evidence, advice)


def _talks_to_a_process(stack: Stack) -> bool:
    return any(frame.function.package == "multiprocessing" for frame in stack.frames[-4:])


def _is_under_sb3(stack: Stack) -> bool:
    return any(frame.function.package == "stable_baselines3" for frame in stack.frames)


KIND = Kind(
    name="environment",
    title="The environment",
    checks=[
        Check(
            Ledger,
            detect,
            when="A simulator's `step` and `reset` are slow. It says whether they compute or wait",
            saving="All of it",
        )
    ],
    phases=[ENVIRONMENT],
)
