"""The spool's process. Its argument is the spool's directory."""

import os
import sys

if __name__ == "__main__":
    if os.fork():  # Whoever started it need not reap it.
        os._exit(0)
    os.setsid()

    from schedload._jobs.spool.server import serve

    serve(sys.argv[1])
