"""with_library.py LIBRARY SCRIPT ARGUMENT...

Runs the script, and fails unless LIBRARY is the only libfabric that it loaded.
"""

import runpy
import sys
from pathlib import Path


def loaded_libraries() -> set[Path]:
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return {Path(m.split(maxsplit=5)[5]) for m in mappings if "/libfabric.so" in m}


def main() -> None:
    expected = Path(sys.argv[1]).resolve()
    sys.argv = sys.argv[2:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        if loaded_libraries() != {expected}:
            sys.exit(f"loaded {loaded_libraries()} in place of {expected}")


if __name__ == "__main__":
    main()
