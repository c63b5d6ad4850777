"""How large a saving must be for a finding, and how savings are stated."""

from typing import Final

from stepwatch.analysis.schema.parts import Finding
from stepwatch.system.units import counted

WORTH_A_FINDING: Final = 0.1  # of the loop. Less is hard to tell from the noise between two runs
FAR_BELOW: Final = 0.7  # of its phase, under which a saving needs explaining
_MOST_SAVED = 0.99  # some work always stays, and more would be printed as "100%"


def saving(share: float) -> float:
    return min(_MOST_SAVED, max(0.0, float(share)))


def verdict_on(findings: list[Finding]) -> str:
    text = f"{counted(len(findings), 'thing')} to change"
    total = saving(sum(each.saving_share or 0 for each in findings))  # savings may overlap
    if total and len({each.rank for each in findings}) == 1:
        about = "up to" if any(each.is_upper_bound for each in findings) else "about"
        text += f", {'together ' * (len(findings) > 1)}worth {about} {total:.0%} of the loop's time"
    return text + "."
