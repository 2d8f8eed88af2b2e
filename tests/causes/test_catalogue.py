"""Every entry has its words in both languages, a log that fires it and a near miss that does not."""

import re
from functools import cache
from pathlib import Path

import pytest
import tomli

from firstfault import catalogue
from firstfault.catalogue import advice, entry_files
from firstfault.catalogue.entry import FAMILIES
from firstfault.catalogue.matching import BUILT_IN
from firstfault.diagnose.classify import Classifier
from firstfault.diagnose.identify import identify
from firstfault.diagnose.judge import judge
from firstfault.logs.reader import read_text

CATALOGUE = catalogue.load()
COMMON_VALUES = {"who", "rank", "host", "kind", "message", "absent"}
WITNESS_FACTS = {"index", "size", "module", "unused_parameters", "file", "file_size", "action", "partial_file"}
CHINESE = re.compile("[\u4e00-\u9fff]")

every_entry = pytest.mark.parametrize("entry", CATALOGUE.entries, ids=lambda entry: entry.id)
every_text_entry = pytest.mark.parametrize(
    "entry", [entry for entry in CATALOGUE.entries if entry.reads_text], ids=lambda entry: entry.id
)


@cache
def samples():
    paths = sorted(Path(__file__).parent.glob("*.toml"))
    return {id: sample for path in paths for id, sample in tomli.loads(path.read_text(encoding="utf-8")).items()}


def all_words(entry):
    return [
        entry.title,
        entry.summary,
        *([entry.explanation] if entry.explanation else []),
        *entry.readings,
        *entry.fixes,
    ]


def verdict_ids(events):
    verdict = judge(events, CATALOGUE, "en")
    return {part.id for part in (verdict.cause, *verdict.consequences, *verdict.other_failures) if part}


def readings(events):
    """The entries that win some error of the log, whatever the judge then makes of them."""
    return {symptom.entry.id for symptom in Classifier(CATALOGUE, "en").classify(identify(events))}


def events_of(log):
    return read_text(log, CATALOGUE.triggers, source="job.log")


@pytest.mark.parametrize("path", sorted(catalogue.BUILT_IN.rglob("*.toml")), ids=lambda path: path.stem)
def test_file_has_sound_ids_triggers_and_patterns(path):
    assert entry_files.read_checked(path)


def test_ids_are_unique():
    ids = [entry.id for entry in CATALOGUE.entries]
    assert sorted(id for id in set(ids) if ids.count(id) > 1) == []


def test_every_sample_belongs_to_an_entry():
    assert [id for id in samples() if id not in CATALOGUE] == []


@every_entry
def test_entry_is_complete(entry):
    for words in all_words(entry):
        assert words.en and words.zh, f"both languages are needed: {words}"
    assert CHINESE.search(entry.summary.zh)
    if entry.role == "cause":
        # A detector chooses among its entry's fixes by the values that it gives.
        always = [fix for fix in entry.fixes if not fix.when and not fix.holds and not (fix.needs and entry.reads_text)]
        assert always, "one fix must apply in every setting"
    assert [name for name in (*entry.explains, *entry.supports) if name not in CATALOGUE and name not in FAMILIES] == []
    if entry.reads_text:
        groups = {name for pattern in (entry.pattern, *entry.values) for name in re.compile(pattern).groupindex}
        used = {name for words in all_words(entry) for name in words.names()} | {
            fix.needs.removeprefix("!") for fix in entry.fixes
        }
        assert used - groups - advice.spelled_names() - COMMON_VALUES - WITNESS_FACTS - {""} == set(), (
            "no pattern gives these values"
        )


@every_text_entry
def test_log_fires_it_and_near_miss_does_not(entry):
    sample = samples()[entry.id]
    fired, missed = events_of(sample["fires"]), events_of(sample["near_miss"])

    if entry.role == "cause":
        cause = judge(fired, CATALOGUE, "en").cause
        assert cause and cause.id == entry.id
        assert cause.fixes and cause.evidence
    else:
        assert entry.id in readings(fired)
    assert entry.id not in verdict_ids(missed) | readings(missed)


@pytest.mark.parametrize(
    ("id", "log"),
    [(id, log) for id, sample in samples().items() for log in sample.get("also", ())],
    ids=lambda value: value if value in CATALOGUE else "",
)
def test_other_wordings_lead_to_the_same_cause(id, log):
    cause = judge(events_of(log), CATALOGUE, "en").cause
    assert cause and cause.id == id


def test_the_built_in_entries_are_found_by_what_their_files_say():
    """Only the headings are read at the start, and those are picked out line by line."""
    whole = [entry for path in sorted(BUILT_IN.rglob("*.toml")) for entry in entry_files.read_checked(path)]
    headings = entry_files.read_headings(BUILT_IN)
    assert [heading.entry for heading in headings] == whole
    for key in set(entry_files.Heading.__struct_fields__) - {"source"}:
        assert [getattr(heading, key) for heading in headings] == [getattr(entry, key) for entry in whole]
