"""Acting or generating that takes longer than it must, or that outweighs the learning."""

from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.rl_split import learning_s
from stepwatch.analysis.run.rollouts import acted_for_at_once, environment_of, generation_of
from stepwatch.analysis.schema.parts import Environment, Generation
from stepwatch.store.rows import ENVIRONMENT, OTHER, ROLLOUT
from stepwatch.system.units import counted, duration, figure

_ONE_AT_A_TIME = 1.5  # inputs in a call on average, under which nearly all calls have one
_MOSTLY_IDLE = 0.5  # of the rollouts' time, from which a GPU waits for their launches
_MUCH_WAITING = 0.3  # of decoding. With less, sequences end about as evenly as can be had


def detect(ledger: Ledger) -> Iterator[Cause]:
    total_s, samples, data = ledger.phase_cost_s(ROLLOUT), ledger.samples, ledger.data
    environment = environment_of([data.source])
    keeping_s = _take_the_bookkeeping(ledger) if environment else 0.0
    if total_s < ledger.floor_s:
        return
    is_idle = ledger.idle_s[ROLLOUT] > _MOSTLY_IDLE * total_s
    paced = data.source._replace(loop=data.device.paced_loop()) if data.device else data.source
    if generation := generation_of([paced]):
        evidence, remedies = _on_generation(ledger, generation, total_s)
    else:
        evidence, remedies = _on_acting(ledger, environment, total_s)
    if is_idle:
        idles = "idles for" if data.device and data.device.is_measured else "may idle for up to"
        evidence += f" The GPU {idles} {ledger.idle_s[ROLLOUT] / total_s:.0%} of that."
        words = "Replay each call as a CUDA graph"
        words += ", with a static cache." if generation else ", or act with a copy on the CPU."
        remedies.append([edit(words)])
    others_s = learning_s(data), data.paced_s[ENVIRONMENT]
    if not remedies and not (ledger.loop.trains and total_s > max(others_s)):
        return
    if not remedies:
        words = "Generate with an inference engine"
        if environment:
            words = "Act for more environments in each call, with as many steps between updates"
        remedies = [
            [edit(words), ", or ", edit("run it in other processes.", changes_results=True)]
        ]
    culprit = find_culprit(samples, samples.in_phases(ROLLOUT), lambda stack: stack.outside_model)
    evidence += f" It is called in {culprit}." if culprit else ""
    # The copies and small kernels around each call are paid once a call too, and go with it.
    if is_idle and keeping_s:
        evidence += f" The tensor work around those calls takes {duration(keeping_s)} more."
        total_s += keeping_s
    ledger.take_phase(ROLLOUT)
    advice = [part for remedy in remedies for part in (" ", *remedy)][1:]
    yield Cause(where_of(culprit), ledger.share(total_s), evidence, advice, is_upper_bound=True)


def _take_the_bookkeeping(ledger: Ledger) -> float:
    """Storing transitions is part of the algorithm, and no host code to run less often."""
    samples = ledger.samples
    loops = samples.functions(samples.in_phases(ROLLOUT))
    in_library = samples.where(lambda stack: stack.is_in_library_loop)
    in_loop = samples.where(lambda x: x.own and x.own[-1].function in loops)
    return ledger.take(samples.in_phases(OTHER) & (in_library | (in_loop & ~ledger.activity.plain)))


def _on_acting(
    ledger: Ledger, environment: Environment | None, total_s: float
) -> tuple[str, list[Advice]]:
    evidence = f"Acting takes {duration(total_s)}"
    if environment and environment.steps:
        evidence += f", {duration(total_s / environment.steps)} for each environment step"
    if not (environment and environment.at_once):
        return f"{evidence}.", []
    stepped = round(environment.at_once)
    acted_for = acted_for_at_once(ledger.data.source, environment)
    if acted_for == 1 < stepped:
        evidence += f". {stepped:,} environments are stepped together, but each call acts for one."
        return evidence, [[edit(f"Call the model once, on all {stepped:,} observations.")]]
    if acted_for:
        evidence += f". Each call acts for {counted(acted_for, 'environment')}."
    else:
        evidence += f", with {counted(stepped, 'environment')} stepped at a time."
    words = (
        "Step several environments together, so that one call acts for all, with as many steps "
        "between updates as now."
    )
    return evidence, [[edit(words)]] * ((acted_for or stepped) == 1)


def _on_generation(
    ledger: Ledger, generation: Generation, total_s: float
) -> tuple[str, list[Advice]]:
    evidence, at_once = f"Generating takes {duration(total_s)}", generation.at_once
    evidence += (
        f", at {figure(generation.tokens_per_s)} tokens/s" if generation.tokens_per_s else ""
    )
    evidence += f", for {counted(round(at_once), 'sequence')} at a time." if at_once else "."
    prefill_s, decode_s, waiting_s = generation.prefill_s, generation.decode_s, generation.waiting_s
    if prefill_s and decode_s:
        evidence += f" Decoding is {decode_s / (prefill_s + decode_s):.0%} of that."
    remedies: list[Advice] = []
    if not generation.uses_cache:
        evidence += " Each token goes through the whole sequence again."
        if generation.calls:
            remedies.append(["Pass ", option("use_cache", False, True, is_at_cause=True), "."])
        else:
            remedies.append([edit("Keep a KV cache or the state, and feed only the newest token.")])
    if at_once and at_once < _ONE_AT_A_TIME:
        remedies.append([edit("Generate for several prompts in one call.")])
    if waiting_s and decode_s and waiting_s > max(_MUCH_WAITING * decode_s, ledger.floor_s):
        evidence += f" For {waiting_s / decode_s:.0%} of it, a sequence waits for the longest."
        words = "Batch prompts whose answers are of like length, or use continuous batching."
        remedies.append([edit(words)])
    return evidence, remedies


KIND = Kind(
    name="rollout",
    title="Acting and generating",
    checks=[
        Check(
            Ledger,
            detect,
            when="The model acts or generates for one input at a time, with no KV cache, with "
            "finished sequences waiting, or with the GPU mostly idle; or that takes longer than "
            "both the learning and the environment",
            saving="All of it, as an upper bound",
        )
    ],
    phases=[ROLLOUT],
)
