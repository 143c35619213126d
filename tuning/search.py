"""Decides one setting after another, each on top of those before it.

So the final combination has itself been run, and two changes that win alone cannot lose together.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from tailrace._values import SettingValue
from tuning.config import Line, literal
from tuning.duel import Verdict
from tuning.profiles import Question

Compare = Callable[[Mapping[str, SettingValue], str, SettingValue], Verdict]
"""Tries these settings against the same with one value changed."""

_FLUSH = "log_flush_interval_messages"
_RELAXED_FLUSH = 100_000


class Trial(Struct, frozen=True):
    setting: str
    holder: SettingValue
    challenger: SettingValue
    verdict: Verdict


def count_trials(questions: Sequence[Question], try_relaxed: bool) -> int:
    return sum(len(question.challengers) for question in questions) + try_relaxed


def search(questions: Sequence[Question], compare: Compare, try_relaxed: bool) -> list[Trial]:
    chosen = {question.name: question.default for question in questions}
    trials = []
    for question in questions:
        for challenger in question.challengers:
            verdict = compare(dict(chosen), question.name, challenger)
            trials.append(Trial(question.name, chosen[question.name], challenger, verdict))
            if verdict.wins:
                chosen[question.name] = challenger
    if try_relaxed:
        trials.append(Trial(_FLUSH, 1, _RELAXED_FLUSH, compare(chosen, _FLUSH, _RELAXED_FLUSH)))
    return trials


def answer(question: Question, trials: Sequence[Trial]) -> Line:
    """The last winner, or else the default."""
    own = [trial for trial in trials if trial.setting == question.name]
    findings = [
        f"Against {literal(trial.holder)}, {literal(trial.challenger)} {trial.verdict.describe()}."
        for trial in own
    ]
    if winners := [trial.challenger for trial in own if trial.verdict.wins]:
        reason = f"Chosen over the default, {literal(question.default)}."
        return Line(question.name, winners[-1], " ".join((reason, *findings)))
    if not own:
        outcome = "Not tried."
    elif all(trial.verdict.gain is None for trial in own):
        outcome = "Undecided: give more --seconds."
    else:
        outcome = "Nothing beat it by more than the noise."
    reason = f"The default: {question.meaning}. {outcome}"
    return Line(question.name, question.default, " ".join((reason, *findings)))


def flush_lines(trials: Sequence[Trial]) -> list[Line]:
    """A relaxed flush that wins is only offered: no speed decides what may be lost."""
    reason = "A record is acknowledged only after it is synced, so a power cut loses none."
    verdict = next((trial.verdict for trial in trials if trial.setting == _FLUSH), None)
    if verdict is None:
        return [Line(_FLUSH, 1, reason)]
    if not verdict.wins:
        return [Line(_FLUSH, 1, f"{reason} Relaxing that did not win: it {verdict.describe()}.")]
    risk = (
        f"A relaxed flush {verdict.describe()}. The risk: a power cut can lose acknowledged "
        "records, those of about the last log_flush_interval_ms. To accept that, put this line in "
        "place of the one above."
    )
    return [Line(_FLUSH, 1, reason), Line(_FLUSH, _RELAXED_FLUSH, risk, active=False)]
