import json
from urllib.parse import quote

import pytest

from firstfault import redact
from firstfault.events.failure import Error, Raised

ODD = "pä ss'w\\rd/9"


@pytest.mark.parametrize(
    ("environ", "argv", "secret"),
    [
        ({"FIRSTFAULT_TOKEN": "swordfish"}, [], "swordfish"),
        ({"DB_PASS": "hunter2\n"}, [], "hunter2"),
        ({"MAPS_KEY": "0a1b2c3d4e" * 4}, [], "0a1b2c3d4e" * 4),
        ({"DATABASE_URL": "postgres://ana:Tr0ub%40dor@db/runs"}, [], "Tr0ub@dor"),
        ({}, ["t.py", "--password", "two words"], "two words"),
        ({}, ["t.py", "logger.api_key=48151623"], "48151623"),
        ({}, ["sh", "-c", "sshpass -p hunter2 ssh node1"], "hunter2"),
    ],
)
def test_a_value_of_the_job_is_masked_where_nothing_names_it(environ, argv, secret):
    assert redact.text(f"refused '{secret}'.") == f"refused '{secret}'."
    redact.remember(environ, argv)
    assert redact.text(f"refused '{secret}'.") == "refused '***'."


@pytest.mark.parametrize("shown", [ODD, repr(ODD)[1:-1], json.dumps(ODD)[1:-1], quote(ODD, safe="")])
def test_so_are_its_escaped_forms(shown):
    redact.remember({"PASSWORD": ODD}, [])
    assert redact.text(f"<{shown}>") == "<***>"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("HF_TOKEN", value) for value in ("", "1", "true", "None", "29500", "memory", "distributed", "00000000")),
        ("PWD", "/data/run1"),
        ("HF_TOKEN_PATH", "secrets/token1"),
        ("TOKENIZER", "llama3-8b"),
        ("MAX_TOKENS", "123456789"),
        ("EOS_TOKEN", "endoftext"),
        ("GIT_AUTHOR_NAME", "ana.lee2"),
        ("PASSWORD", "ana_lee1"),
    ],
)
def test_a_trivial_or_public_value_is_not(name, value):
    redact.remember({name: value, "USER": "ana_lee1"}, [])
    assert redact.text(f"saw {value} here") == f"saw {value} here"


def test_a_word_or_number_is_not_masked_inside_a_longer_one():
    redact.remember({"A_PASSWORD": "operator", "B_PASSWORD": "48151623"}, [])
    assert redact.text("operators 1481516230 operator") == "operators 1481516230 ***"


def test_an_event_stays_readable_when_a_password_is_one_of_our_words():
    redact.remember({"PASSWORD": "in-flight"}, [])
    masked = redact.data(Raised(error=Error("E", "in-flight"), fate="in-flight"))
    assert (masked.error.message, masked.fate) == ("***", "in-flight")
