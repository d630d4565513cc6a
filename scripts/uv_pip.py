"""Runs `uv pip COMMAND ARGS` with pip's network settings.

uv re-creates an environment from its cache in seconds, but ignores pip's configuration, which is
where a machine behind a mirror or a proxy has these. uv's own variables win where they are set.
Without `--python`, it works for this interpreter. Without `--constraints`, it installs the versions
of constraints/main.txt.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

PINS = Path(__file__).parent / "constraints" / "main.txt"
# pip's option: uv's variable, and what separates its values.
VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "client-cert": ("SSL_CLIENT_CERT", " "),
    "proxy": ("ALL_PROXY", " "),
    "timeout": ("UV_HTTP_TIMEOUT", " "),
    "default-timeout": ("UV_HTTP_TIMEOUT", " "),
}


def pip_options() -> dict[str, str]:
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    entries = dict(line.split("=", 1) for line in listing.splitlines())
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # Later ones override.
        for key, value in entries.items()
        if key.startswith(section)
    }


def main() -> None:
    for option, value in pip_options().items():
        values = value.split()
        if option == "find-links":  # pip skips a missing folder; uv fails.
            values = [link for link in values if "://" in link or Path(link).exists()]
        if option in VARIABLES and values:
            variable, separator = VARIABLES[option]
            os.environ.setdefault(variable, separator.join(values))
    uv = str(Path(sys.executable).with_name("uv"))
    command, *arguments = sys.argv[1:]
    options = [] if "--python" in arguments else ["--python", sys.executable]
    if command == "install":
        # Otherwise every trainer compiles torch and Transformers as it starts, all at once.
        options += ["--compile-bytecode", "--build-constraints", str(PINS)]
        options += [] if "--constraints" in arguments else ["--constraints", str(PINS)]
    os.execv(uv, [uv, "pip", command, *options, *arguments])


if __name__ == "__main__":
    main()
