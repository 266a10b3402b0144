import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("command", [["info"], ["check", "--device", "cpu", "swiglu"]], ids=lambda command: command[0])
def test_a_closed_pipe_ends_a_command_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([sys.executable, "-m", "hmops", *command], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, "")
