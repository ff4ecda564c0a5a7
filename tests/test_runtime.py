import os
import subprocess
import sys
from pathlib import Path

import pytest

SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
PROGRAM = """
import os, sys
from jaxlm.util import process
print("started", flush=True)
process.use_huge_pages()
print(os.environ.get("GLIBC_TUNABLES"), *sys.argv[1:])
"""


@pytest.mark.skipif(not SETTING.exists() or "[madvise]" not in SETTING.read_text(), reason="no huge pages to ask for")
def test_only_a_commands_own_process_is_started_again_and_only_once(tmp_path):
    (script := tmp_path / "command.py").write_text(PROGRAM)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GLIBC_", "MALLOC_"))}
    own, hosted = (
        subprocess.check_output([sys.executable, *start, "a b"], env=env, text=True)
        for start in ([script], ["-c", PROGRAM])
    )
    assert own == "started\nstarted\nglibc.malloc.hugetlb=1 a b\n"
    assert hosted == "started\nNone a b\n"
