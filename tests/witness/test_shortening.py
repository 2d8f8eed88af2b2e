"""A credential reaches the launcher whole and with its label, where it can be masked, or not at all."""

import pytest

SECRET = "Zq9xW7vT5rP3nL1jH8fD6bZ4"
FORMS = {
    "bare": f"hf_{SECRET}",
    "url": f"https://me:{SECRET}@example.org/data",
    "header": f"Authorization: Bearer {SECRET}",
    "quoted words": f"password = 'Zq9x W7vT {SECRET}'",
    "private key": f"-----BEGIN PRIVATE KEY-----\n{(SECRET + chr(10)) * 20}-----END PRIVATE KEY-----",
}
# One process for each place of the credential, from before the first cut to past the second.
SCRIPT = """
import os
form = {form!r}
for before in [*range(5940 - len(form), 6010, 7), *range(13940 - len(form), 14010, 7)]:
    if os.fork() == 0:
        filler = "step " * 4000
        raise ValueError(filler[:before] + " " + form + " " + filler[before + len(form) + 2 :])
    os.wait()
"""


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_long_message_is_not_cut_through_a_credential(bench, form):
    bench.run(SCRIPT.format(form=form))

    messages = [event.error.message for event in bench.raised("fatal")]
    assert {form in message for message in messages} == {True, False}
    for message in messages:
        assert message.startswith("step step") and message.endswith("step ") and "\n[...]\n" in message
        rest = message.replace(form, "")
        assert not any(SECRET[start : start + 3] in rest for start in range(len(SECRET) - 2))


def test_long_name_of_a_thread_is_not_cut_through_a_credential(bench):
    source = f"""
        import threading, time
        threading.Thread(target=time.sleep, args=(600,), name="upload " * 12 + {FORMS["url"]!r}).start()
        print("ready", flush=True); input()
    """
    process = bench.ready(source)

    assert bench.hub.probe([process.pid], 30)[process.pid].threads[1].name == "upload " * 12 + "[...]"
