"""A shell in tmux, which is a real terminal that can be typed on, resized and read."""

import os
import shlex
import subprocess

from monitoring import program
from paramctl import PARAMCTL
from support import wait_until

_SECONDS = 30


class Terminal:
    def __init__(self, folder):
        self._command = [program("tmux"), "-u", "-f", os.devnull, "-S", str(folder / "tmux")]
        shell = ["env", "--unset=NO_COLOR", "LC_ALL=C.UTF-8", "PS1=$ ", "sh"]
        self._tmux("new-session", "-d", "-x", "100", "-y", "30", *shell)
        self.expect("$")

    def _tmux(self, *words):
        return subprocess.check_output([*self._command, *words], encoding="utf-8")

    def paramctl(self, *words, environment=""):
        """The shell then prints the exit status, if the terminal's settings are as they were."""
        command = f"{environment} {shlex.join([str(PARAMCTL), *words])}"
        check = '[ "$(stty -g)" = "$before" ] && echo "restored, status $status"'
        self.press(f"before=$(stty -g); trap : INT; {command}; status=$?; {check}", "Enter")

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def resize(self, columns, rows):
        self._tmux("resize-window", "-x", str(columns), "-y", str(rows))

    def text(self, *, with_escapes=False):
        return self._tmux("capture-pane", "-p", *(["-e"] if with_escapes else []))

    def is_full_screen(self):
        return self._tmux("display-message", "-p", "#{alternate_on}#{cursor_flag}") != "01\n"

    def expect(self, *texts):
        """Returns the screen, once it shows them all."""
        screen = ""

        def shows_all():
            nonlocal screen
            screen = self.text()
            return all(text in screen for text in texts)

        try:
            wait_until(shows_all, _SECONDS)
        except AssertionError:
            raise AssertionError(f"{texts} did not appear on:\n{screen}") from None
        return screen

    def close(self):
        self._tmux("kill-server")
