"""Telling the outside world of a failure: the user's `--on-failure` command, and Kubernetes.

Nothing here raises, since an alert that goes wrong must not change how the job ends.
"""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Callable

from firstfault.agent.options import Options
from firstfault.language import Lang, tr
from firstfault.log import suppress
from firstfault.process.handle import ProcessHandle
from firstfault.report import plain
from firstfault.verdict import Verdict

_TERMINATION_LOG = "/dev/termination-log"  # the default of a container's terminationMessagePath
_TERMINATION_BYTES = 4096  # the kubelet keeps no more


def send(verdict: Verdict, options: Options, warn: Callable[[str], None]) -> None:
    if verdict.status != "failed":
        return
    _write_termination_message(verdict, options.lang, warn)
    if options.on_failure and (problem := _run(options.on_failure, plain.to_json(verdict), options)):
        warn(tr(options.lang, f"the --on-failure command {problem}", f"--on-failure 命令{problem}"))


def _write_termination_message(verdict: Verdict, lang: Lang, warn: Callable[[str], None]) -> None:
    chosen = os.environ.get("FIRSTFAULT_TERMINATION_LOG")
    if not chosen and "KUBERNETES_SERVICE_HOST" not in os.environ:
        return
    line = f"firstfault: {plain.one_line(verdict, lang)}"
    whole_characters = line.encode()[:_TERMINATION_BYTES].decode(errors="ignore")
    try:
        # The kubelet makes the file. If the default one is missing, this pod keeps its message elsewhere.
        with open(chosen or _TERMINATION_LOG, "wb" if chosen else "r+b") as file:
            file.write(whole_characters.encode())
            file.truncate()
    except OSError as error:
        if chosen:
            warn(tr(lang, f"cannot write {chosen}: {error.strerror}", f"无法写入 {chosen}：{error.strerror}"))


def _run(command: str, verdict: bytes, options: Options) -> str | None:
    """What went wrong, if anything. The verdict holds log text, so it travels on stdin alone."""
    lang, limit = options.lang, options.on_failure_timeout
    try:
        # Its output goes to stderr: stdout belongs to the job.
        process = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
    except (OSError, ValueError) as error:
        return tr(lang, f"could not start: {error}", f"无法启动：{error}")
    try:
        process.communicate(verdict, timeout=limit)
    except subprocess.TimeoutExpired:
        return tr(lang, f"was stopped after {limit:g} s", f"运行超过 {limit:g} 秒，已被终止")
    finally:
        if process.returncode is None:
            _kill(process)
    code = process.returncode
    return tr(lang, f"exited with code {code}", f"的退出码为 {code}") if code else None


def _kill(process: subprocess.Popen[bytes]) -> None:
    ProcessHandle(process.pid).send_to_group(signal.SIGKILL, "--on-failure-timeout has passed")
    with suppress(OSError):
        if process.stdin:
            process.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # it may be stuck on a dead file system
        process.wait(5)
