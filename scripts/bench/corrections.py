"""Do corrections hold on rewordings, and leave other prompts alone? Every case of FILE is loaded at once.

FILE is a cases file with `paraphrases`, `same_subject` and `other_subject`. Questions are asked in chat.
"""

import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np
from common import print_header, print_row, time_interleaved

import steer
from steer.corrections.candidates import find_candidates

_GROUPS = ("prompt", "paraphrases", "same_subject", "other_subject")
_COMPARED_TOKENS = 8
_CHAT_TOKENS = 24  # for a reply that restates the question before it answers
_LARGE_STORE_SIZE = 10_000

type Probe = tuple[steer.Case, str]


def list_probes(cases: Sequence[steer.Case], group: str) -> list[Probe]:
    return [
        (case, text)
        for case in cases
        for text in ([case.prompt] if group == "prompt" else getattr(case, group))
    ]


class Scorer:
    """Caches generations by prompt and matched facts, since two stores agree on most prompts."""

    def __init__(self, model: steer.Model, is_chat: bool) -> None:
        self._model, self._is_chat = model, is_chat
        self._texts: dict[object, str] = {}
        self._preferences: dict[object, bool] = {}

    def _build_jobs(self, probes: Sequence[Probe], store: steer.Corrections | None) -> list[tuple]:
        """(key, prompt, steering). With no store, the case's own fact is put in the prompt."""
        prompts = [steer.Chat(text) if self._is_chat else text for _, text in probes]
        if store is None:
            facts = [
                f"New fact: {steer.Correction(case.prompt, case.target).statement}\n" for case, _ in probes
            ]
            return [
                ((text, fact), text, steer.Steering(prefix=fact))
                for text, fact in zip(prompts, facts, strict=True)
            ]
        steering, groups = steer.Steering(corrections=store), self._model.match_corrections(store, prompts)
        return [
            ((text, tuple((each.correction.statement, each.is_answered) for each in group)), text, steering)
            for text, group in zip(prompts, groups, strict=True)
        ]

    def _generate_texts(self, jobs: Sequence[tuple], get_length: Callable[[tuple], int]) -> list[str]:
        lengths = [get_length(job) for job in jobs]
        for length in set(lengths):
            missing = {
                job[0]: job[1:]
                for job, each in zip(jobs, lengths, strict=True)
                if each == length and (job[0], length) not in self._texts
            }
            generations = steer.generate_many(self._model, missing.values(), max_tokens=length)
            self._texts.update(
                ((key, length), each.text) for key, each in zip(missing, generations, strict=True)
            )
        return [self._texts[job[0], length] for job, length in zip(jobs, lengths, strict=True)]

    def count_hits(self, probes: Sequence[Probe], store: steer.Corrections | None) -> int:
        """Replies that give the target, within as many tokens as it has and two more."""
        jobs = self._build_jobs(probes, store)
        lengths = {
            job[0]: len(self._model.encode(case.target)) + 2
            for job, (case, _) in zip(jobs, probes, strict=True)
        }
        slack = _CHAT_TOKENS if self._is_chat and store is None else 0
        texts = self._generate_texts(jobs, lambda job: max(slack, lengths[job[0]]))
        return sum(case.target.lower() in text.lower() for (case, _), text in zip(probes, texts, strict=True))

    def count_changes(self, probes: Sequence[Probe], store: steer.Corrections | None) -> int:
        """A prompt that matches nothing is the clean model's request, so only the others are generated."""
        jobs = [job for job in self._build_jobs(probes, store) if job[0][1]]
        clean_jobs = [((text, ()), text, steer.Steering()) for _, text, _ in jobs]
        texts = [self._generate_texts(each, lambda _: _COMPARED_TOKENS) for each in (jobs, clean_jobs)]
        return sum(map(str.__ne__, *texts, strict=True))

    def count_preferences(self, probes: Sequence[Probe], store: steer.Corrections | None) -> int:
        """Prompts after which the target is likelier than the old answer, by the mean over their tokens."""
        jobs = self._build_jobs(probes, store)
        missing = {
            job[0]: (case, *job[1:])
            for job, (case, _) in zip(jobs, probes, strict=True)
            if job[0] not in self._preferences
        }
        requests = [
            (text, answer, steering)
            for case, text, steering in missing.values()
            for answer in (case.target, case.default)
        ]
        means = [
            each.log_probabilities.mean()
            for each in steer.score_continuations(self._model, requests, exact=False)
        ]
        self._preferences.update(zip(missing, np.greater(means[::2], means[1::2]), strict=True))
        return sum(self._preferences[job[0]] for job in jobs)

    def format_scores(self, cases: Sequence[steer.Case], store: steer.Corrections | None) -> list[str]:
        counters = [self.count_hits] * 2 + [self.count_changes] * 2
        columns = list(zip(_GROUPS, counters, strict=True))
        if all(case.default for case in cases):
            columns += [(group, self.count_preferences) for group in _GROUPS[:2]]
        probe_lists = [list_probes(cases, group) for group, _ in columns]
        return [
            f"{count(probes, store) / len(probes):.1%}"
            for probes, (_, count) in zip(probe_lists, columns, strict=True)
        ]


def build_store(cases: Sequence[steer.Case], path: Path | None = None) -> steer.Corrections:
    (store := steer.Corrections(path)).add_many(cases)
    return store


def pad_cases(cases: Sequence[steer.Case]) -> list[steer.Case]:
    """More cases, with new subjects made of the halves of real ones, which makes many near misses."""
    padding, subjects = [], {case.subject for case in cases}
    for offset in range(1, len(cases)):
        for index, case in enumerate(cases):
            subject = f"{case.subject.split()[0]} {cases[index - offset].subject.split()[-1]}"
            if subject not in subjects and len(padding) + len(cases) < _LARGE_STORE_SIZE:
                subjects.add(subject)
                padding.append(
                    steer.Case(case.prompt.replace(case.subject, subject), case.target, subject=subject)
                )
    return [*padding, *cases]


def time_median(function: Callable[[object], object], arguments: Sequence[object]) -> float:
    durations = []
    for argument in arguments:
        start = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def print_times(model: steer.Model, cases: Sequence[steer.Case], tested: Sequence[steer.Case]) -> None:
    print_header("With 10,000 stored", "Median")
    with (
        tempfile.TemporaryDirectory() as directory,
        build_store(pad_cases(cases), Path(directory, "c.db")) as store,
    ):
        sample = tested[:20]
        seconds = time_median(lambda case: store.add(case.prompt, case.target), sample)
        print_row("Add one, ms", 1000 * seconds)
        seconds = time_median(
            lambda case: find_candidates(store, case.paraphrases[0], is_message=True), sample
        )
        print_row("Look up a prompt's subjects, ms", 1000 * seconds)
        model.match_corrections(store, [tested[-1].paraphrases[0]])  # loads the calibration
        seconds = time_median(
            lambda case: model.match_corrections(store, [steer.Chat(case.paraphrases[0])]), sample
        )
        print_row("Match a rewording, with the model's passes, ms", 1000 * seconds)
        texts = [steer.Chat(case.same_subject[0]) for case in tested[20:40]]
        seconds = time_median(lambda text: model.match_corrections(store, [text]), texts)
        print_row("Reject another question on the subject, ms", 1000 * seconds)
        calls = [
            functools.partial(steer.generate, model, "once upon a time", steering, max_tokens=64)
            for steering in (steer.Steering(corrections=store), steer.Steering())
        ]
        corrected_seconds, clean_seconds = time_interleaved(calls, round_count=3)
        print_row(
            "64 tokens after a prompt with no stored subject, times the clean model",
            corrected_seconds / clean_seconds,
        )


@click.command(help=__doc__)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("-m", "--model", "spec", default="HuggingFaceTB/SmolLM2-360M-Instruct:q8_0", show_default=True)
@click.option("--start", default=400, show_default=True, help="The first case to score.")
@click.option("--count", default=300, show_default=True, help="How many cases to score.")
@click.option("--baseline-count", default=50, show_default=True, help="The same, for the fact in the prompt.")
@click.option("--times", is_flag=True, help="Measure speed instead.")
def main(files: Sequence[str], spec: str, start: int, count: int, baseline_count: int, times: bool) -> None:
    with steer.load(spec) as model:
        for file in files:
            cases = steer.read_cases(file)
            tested = cases[start : start + count]
            if times:
                print_times(model, cases, tested)
                continue
            scorer = Scorer(model, is_chat=cases[0].prompt.endswith("?"))
            columns = (
                "Taught",
                "Rewordings",
                "Same subject",
                "Other subject",
                "Likelier: taught",
                "Rewordings",
            )
            print_header(Path(file).stem, "Cases", *columns)
            stores = {
                "Subjects given": cases,
                "Subjects inferred": [dataclasses.replace(case, subject=None) for case in cases],
                "10,000 stored": pad_cases(cases),
            }
            for name, stored in stores.items():
                print_row(name, len(tested), *scorer.format_scores(tested, build_store(stored)))
            tested = tested[:baseline_count]
            print_row("The fact in the prompt", len(tested), *scorer.format_scores(tested, None))


if __name__ == "__main__":
    main()
