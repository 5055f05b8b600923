"""Set up the Makefile's virtual environment: `python .ci/bootstrap.py DIRECTORY [EXTRA ...]`.

A torch or Triton that the running Python can import is used where it is, never replaced.
"""

import importlib.util
import re
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

FALLBACKS = {"torch": "torch==2.13.0", "triton": "triton==3.6.0"}
# For the xDiT tests. What else these require is never imported there, and may replace torch.
WITHOUT_REQUIREMENTS = {"xfuser", "distvae", "yunchang"}


class Environment:
    def __init__(self, directory: Path) -> None:
        self.python = directory / "bin" / "python"
        if not (directory / "bin" / "pip").exists():
            venv.create(directory, symlinks=True, with_pip=True)
        self.site = Path(self.evaluate("import sysconfig; print(sysconfig.get_path('purelib'))"))

    def evaluate(self, code: str) -> str:
        return subprocess.check_output([self.python, "-c", code], text=True).strip()

    def can_import(self, module: str) -> bool:
        """Ask by module, since ROCm's Triton is distributed under other names."""
        code = f"import importlib.util as u; print(u.find_spec({module!r}) is not None)"
        return self.evaluate(code) == "True"

    def inherit_packages(self) -> None:
        """See the running Python's packages, after our own.

        --system-site-packages would skip an active virtual environment, and `site.addsitedir`
        would leak its setuptools into pip's isolated builds.
        """
        command = [sys.executable, "-I", "-S", "-c", "import sys; print(*sys.path, sep='\\n')"]
        standard = subprocess.check_output(command, text=True).splitlines()
        theirs = [Path(path).resolve() for path in sys.path[1:] if path not in standard]
        if self.site.resolve() not in theirs:
            editable = [
                file.read_text() for path in theirs for file in path.glob("__editable__*.pth")
            ]
            (self.site / "inherited.pth").write_text("\n".join([*map(str, theirs), *editable, ""]))

    def install(self, name: str, target: Sequence[str], extras: Sequence[str] = ()) -> None:
        """Install a package and what it requires, bar torch and Triton."""
        self.pip("--no-deps", *target)
        code = f"import importlib.metadata as m; print(*m.requires({name!r}) or (), sep='\\n')"
        chosen = rf"""; *extra == ["']({"|".join(extras)})["']$"""
        requirements = [re.sub(chosen, "", line) for line in self.evaluate(code).splitlines()]
        names = {line: re.split(r"[^\w-]", line)[0] for line in requirements}
        alone = [line for line in names if names[line] in WITHOUT_REQUIREMENTS]
        self.pip(*(line for line in names if names[line] not in FALLBACKS and line not in alone))
        if alone:
            self.pip("--no-deps", *alone)

    def pip(self, *arguments: str) -> None:
        if arguments:
            options = ["-qq", "--no-warn-conflicts", "--no-compile"]
            subprocess.run([self.python, "-m", "pip", "install", *options, *arguments], check=True)

    def compile_modules(self) -> None:
        """On all cores, where pip would use one. Some packages ship files that do not compile."""
        subprocess.run([self.python, "-Wignore", "-m", "compileall", "-qq", "-j0", self.site])


def main(directory: str, *extras: str) -> None:
    environment = Environment(Path(directory))
    if any(map(importlib.util.find_spec, FALLBACKS)):
        environment.inherit_packages()
    for module, requirement in FALLBACKS.items():
        unfinished = Path(directory, f".installing-{module}")  # it may lack its requirements
        if environment.can_import(module) and not unfinished.exists():
            print(f"Keeping the {module} that is already installed", flush=True)
        else:
            print(f"Installing {requirement}", flush=True)
            unfinished.touch()
            environment.install(module, [requirement])
            unfinished.unlink()
    print("Installing sparge_rocm and its requirements, which takes a minute or two", flush=True)
    environment.install("sparge-rocm", ["--editable", "."], extras)
    environment.compile_modules()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed at: {' '.join(map(str, error.cmd))}")
