"""Python's garbage collector."""

from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.store.rows import GC
from stepwatch.system.units import duration

_RARE_THRESHOLD = 100_000  # new objects between collections, against Python's 700 or 2,000
_MADE_RARER = 0.9  # of the time goes with that, since some collections remain


def detect(ledger: Ledger) -> Iterator[Cause]:
    samples, activity = ledger.samples, ledger.activity
    total_s = ledger.phase_cost_s(GC)
    if total_s < ledger.floor_s:
        return
    collecting = samples.in_phases(GC)
    asked = collecting & samples.where(lambda x: x.frames and x.frames[-1].callee == "gc.collect")
    is_asked_for = samples.is_mostly(collecting, asked)
    site, site_s = next(iter(samples.seconds_by(activity.site, collecting).items()), (None, 0.0))
    if site and not is_asked_for and site_s > samples.seconds(collecting) / 2:
        own_s = ledger.cost_s(activity.host & activity.at_site(site))
        if own_s > total_s:
            return  # the code that makes the garbage costs more still, and gets the finding

    culprit = find_culprit(samples, asked if is_asked_for else collecting)
    culprit = culprit if culprit and culprit.share >= 1 / 2 else None
    ledger.take_phase(GC)
    evidence = f"Python's garbage collector ran for {duration(total_s)}"
    advice: Advice
    if is_asked_for:
        evidence += f", because {culprit or 'the loop'} calls gc.collect()."
        remove = edit("Remove that call.", saving_share=ledger.share(total_s))
        advice = [remove, " Tensors are freed without it, unless they are in a cycle."]
    else:
        evidence += f", mostly set off by the objects that {culprit} makes." if culprit else "."
        gain = ledger.share(total_s * _MADE_RARER)
        freeze = option("gc.freeze", None, True, "{setting}() once set-up is done")
        words = "{setting}({value:_})"
        rarer = option("gc.set_threshold", None, _RARE_THRESHOLD, words, saving_share=gain)
        advice = ["Call ", freeze, ", and ", rarer, " so that it runs less often."]
    yield Cause(where_of(culprit), ledger.share(total_s), evidence, advice)


KIND = Kind(
    name="gc",
    title="Garbage collection",
    checks=[
        Check(
            Ledger,
            detect,
            when="The garbage collector is slow, by itself or through `gc.collect()`",
            saving="All of it",
        )
    ],
    phases=[GC],
    advises_a_straggler=True,
)
