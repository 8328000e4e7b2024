"""Runs a Python command in a fork of the ranks' server, which spares it ten seconds of imports."""

import importlib
import itertools
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from multiprocessing import util
from pathlib import Path
from unittest.mock import patch

import huggingface_hub

from launchers.local import LocalLauncher
from launchers.signals import STOP_SIGNALS
from tests.support.lane import IN_LANE, STAND_INS

_SECONDS = 600


def warm_launcher(device="cpu"):
    launcher = LocalLauncher()
    launcher.prepare(device, {}, [*STAND_INS, "tests.support.preloaded"])
    return launcher


def python(*arguments, cwd=None, env=None, fresh=False):
    """As `subprocess.run` with captured text. A test of start-up or of the exit needs a `fresh` interpreter."""
    if fresh or IN_LANE:  # where the server has the stand-ins
        line = [sys.executable, *map(str, arguments)]
        return subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True, timeout=_SECONDS)
    process = Forked(arguments, cwd, env)
    output, errors = process.communicate()
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


class Forked:
    """The part of `subprocess.Popen` that the tests use. `arguments` start with a script, or with -m."""

    def __init__(self, arguments, cwd=None, env=None, joins_streams=False):
        warm_launcher()
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("out", "out" if joins_streams else "errors")]
        given = list(map(str, arguments)), cwd or Path.cwd(), dict(env or os.environ), self._files
        self._process = multiprocessing.get_context("forkserver").Process(target=_run, args=given)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def kill(self):
        self._process.kill()

    def communicate(self, timeout=_SECONDS):
        self._process.join(timeout)
        if self.poll() is None:
            self.kill()
            raise TimeoutError(self._files[0].read_text())
        with self._folder:
            return [file.read_text() for file in self._files]


def _run(arguments, cwd, env, files):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    importlib.reload(huggingface_hub.constants)  # which reads the environment
    for stream, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path[:0] = [str(cwd)] * is_module + list(filter(None, env.get("PYTHONPATH", "").split(os.pathsep)))
    with patch.object(util, "spawnv_passfds", _fork_server):
        warm_launcher()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def _fork_server(_, line, descriptors):
    """The command's ranks need a server with its streams and its environment."""
    if pid := os.fork():
        return pid
    try:
        for kept, following in itertools.pairwise([2, *sorted(descriptors), os.sysconf("SC_OPEN_MAX")]):
            os.closerange(kept + 1, following)
        multiprocessing.forkserver._forkserver.__init__()  # its lock is held
        exec(line[-1], {})
    finally:
        os._exit(0)
