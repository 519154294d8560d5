"""`make controllers`: builds Kueue and Karpenter, and runs each play_*.py. Arguments go to pytest."""

import shutil
import sys
from pathlib import Path

from tests.controllers.build import build
from tests.controllers.isolation import run_isolated
from tests.support import fetch


def main():
    for program in ("go", "unshare"):
        if shutil.which(program) is None:
            return f"`make controllers` needs `{program}`, which is not on the PATH"
    # Nothing can be fetched from inside the namespace.
    build()
    fetch.etcd()
    fetch.kube_apiserver()
    plays = ["-o", "python_files=play_*.py", "-o", f"testpaths={Path(__file__).parent}"]
    return run_isolated(sys.executable, "-m", "pytest", "--verbose", "-raP", *plays, *sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
