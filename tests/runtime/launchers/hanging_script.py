"""`sglang-drama3`, whose steps hang once the file `$HANG_FILE` exists."""

import os
import sys
import threading

from sglang_drama3.runtime.hook import when_imported


def patch():
    step = sys.modules["sglang_drama3.engine.pending"].PendingStep
    collect = step.rows

    def rows(self):
        if os.path.exists(os.environ["HANG_FILE"]):
            threading.Event().wait()
        return collect(self)

    step.rows = rows


when_imported("sglang_drama3.engine.pending", patch)  # a spawned worker runs this too

if __name__ == "__main__":
    from sglang_drama3.cli.main import main

    sys.exit(main())
