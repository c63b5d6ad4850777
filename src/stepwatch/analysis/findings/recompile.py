"""`torch.compile` compiling the same function again and again."""

import re
from collections import Counter
from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.naming import place_of
from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.savings import FAR_BELOW
from stepwatch.analysis.schema.parts import Where
from stepwatch.store.rows import COMPILE
from stepwatch.system.units import counted, duration


def detect(ledger: Ledger) -> Iterator[Cause]:
    again = ledger.recompiles
    total_s = min(sum(x.end_ns - x.start_ns for x in again) / 1e9, ledger.loop.phase_s[COMPILE])
    if not again or total_s < ledger.floor_s:
        return
    traced = [each for each in again if each.is_tracing]
    (name, file, line), _ = Counter((x.function, x.file, x.line) for x in traced).most_common(1)[0]
    guard = next(x.failed_guard for x in reversed(traced) if (x.function, x.file) == (name, file))
    guard = re.sub(r"^\S+: |\s+# .*", "", guard)

    where: Where | None = Where(name, file, line)
    compiled = f"{name} ({place_of(file, line)})"
    if not name or re.search(r"(site|dist)-packages", file):
        caller = find_culprit(ledger.samples, ledger.samples.in_phases(COMPILE))
        where, compiled = where_of(caller), f"what {caller} calls" if caller else "the same code"
    ledger.take_phase(COMPILE)
    is_small_part = total_s < FAR_BELOW * ledger.loop.phase_s[COMPILE]
    rest = " The rest of the phase is first compiles, which are paid once." * bool(is_small_part)
    evidence = (
        f"torch.compile compiled {compiled} again {counted(len(traced), 'time')}, in "
        f"{duration(total_s)}.{rest}"
    )
    evidence += f" The last guard that failed: {guard}" * bool(guard)
    gain = ledger.share(total_s * (1 - 1 / len(traced)))
    yield Cause(where, ledger.share(total_s), evidence, _advice(guard, gain))


def _advice(guard: str, gain: float) -> Advice:
    if "size" in guard or "stride" in guard:
        pad = edit("Pad batches to one shape", changes_results=True, saving_share=gain)
        dynamic = option("torch.compile.dynamic", None, True, saving_share=gain)
        return [pad, ", or compile with ", dynamic, "."]
    words = "Call torch.compile once, outside the loop, and don't reset it."
    if guard:
        words = (
            "Keep that value the same from call to call, pass it as a tensor, or move its use out "
            "of the compiled function."
        )
    return [edit(words, changes_results=bool(guard), saving_share=gain)]


KIND = Kind(
    name="recompile",
    title="Recompiling",
    checks=[
        Check(
            Ledger,
            detect,
            when="`torch.compile` compiles a function again three times or more. It gives the "
            "guard that failed",
            saving="The recompiles",
        )
    ],
    phases=[COMPILE],
    advises_a_straggler=True,
)
