"""One entry point for the measurements: `python -m bench NAME [FLAGS]` runs `bench/NAME.py`."""

import ast
import runpy
import sys
from pathlib import Path


def _measurements() -> dict[str, str]:
    """The files with a command line of their own, and the first line of each one's docstring."""
    texts = {
        path.stem: path.read_text("utf-8")
        for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    }
    return {
        name.replace("_", "-"): (ast.get_docstring(ast.parse(text)) or "").partition("\n")[0]
        for name, text in texts.items()
        if "tyro.cli(" in text
    }


def main() -> None:
    known, name = _measurements(), "".join(sys.argv[1:2]).replace("_", "-")
    if name in known:
        del sys.argv[1]
        runpy.run_module(f"bench.{name.replace('-', '_')}", run_name="__main__", alter_sys=True)
        return
    asked = name in ("-h", "--help")
    lines = (f"  {each:22}{summary}" for each, summary in known.items())
    usage = "usage: python -m bench NAME [FLAGS], where NAME --help lists the flags\n"
    print(usage, *lines, sep="\n", file=sys.stdout if asked else sys.stderr)
    sys.exit(0 if asked else 2)


if __name__ == "__main__":
    main()
