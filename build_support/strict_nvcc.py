"""Runs a compile command, and fails it if a kernel came out slow.

ptxas reports serialised wgmmas (C75xx) as mere information, which -Werror lets through.
"""

import re
import subprocess
import sys

_SLOW = re.compile(r"\bC75\d\d\b|\b[1-9]\d* bytes spill")


def faults(log: str) -> list[str]:
    return [line for line in log.splitlines() if _SLOW.search(line)]


def main(command: list[str]) -> int:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    sys.stdout.write(result.stdout)
    if faults(result.stdout):
        print("error: a kernel spills registers or serialises its wgmmas; see above")
        return 1
    return result.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
