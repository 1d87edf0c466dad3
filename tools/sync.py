"""Regenerate the runtime. Run it with --help, or read UPSTREAM.md."""

import gc
import signal
import sys
from pathlib import Path

from te_sync.commands import cli
from te_sync.project import Project

if __name__ == "__main__":
    gc.set_threshold(cli.GC_THRESHOLD)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status, output = cli.main(Project(Path(__file__).resolve().parent.parent), sys.argv[1:])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    print(output.rstrip("\n"), file=sys.stderr if status else sys.stdout)
    sys.exit(status)
