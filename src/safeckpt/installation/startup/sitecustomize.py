"""`safeckpt run` puts this folder on PYTHONPATH. Any Python on the machine may run it, so its syntax is old."""

import importlib
import os
import sys


class _Refusal:
    """In a Python without safeckpt: a helper may run, but training must not go on unprotected."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            raise RuntimeError(
                "`safeckpt run` has started " + sys.executable + ", which cannot import safeckpt. Install safeckpt "
                "there, or start that program with PYTHON_SAFECKPT_RUN unset."
            )


def _start() -> None:
    try:
        from safeckpt.installation.environment import start
    except (ImportError, SyntaxError, TypeError):  # the last two in a Python that is too old
        sys.meta_path.insert(0, _Refusal())
    else:
        start()


def _chain() -> None:
    """Run the `sitecustomize` that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if os.environ.get("PYTHON_SAFECKPT_RUN"):
    _start()
_chain()
