"""Python runs this as it starts, once `headrace exec` or `headrace.enable` has put its folder on PYTHONPATH.

It waits for the program to import a library that headrace serves, and then runs the `sitecustomize` that it hides.
"""

import os
import sys

_LIBRARIES = ("transformers", "diffusers", "accelerate", "deepspeed")


class _Waiting:
    """A finder that finds nothing itself."""

    has_started = False

    @classmethod
    def _start(cls) -> None:
        cls.has_started = True
        try:
            from headrace.enabling.entry import enable_as_inherited
        except ModuleNotFoundError as error:
            if error.name != "headrace":
                raise
            print(f"headrace: {sys.executable} has no headrace, so nothing is streamed. Install it.", file=sys.stderr)
        else:
            enable_as_inherited()

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> object:
        if cls.has_started or name not in _LIBRARIES:
            return None
        cls._start()
        # The import system has gone past the place where headrace's own finders now are.
        found = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))  # type: ignore[arg-type]
        return next(filter(None, found), None)

    @classmethod
    def find_distributions(cls, context: object = None) -> object:
        if cls.has_started or getattr(context, "name", None) != "deepspeed":
            return ()
        import importlib.metadata

        cls._start()
        return importlib.metadata.distributions(name="deepspeed")


sys.meta_path.insert(0, _Waiting)  # type: ignore[arg-type]
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != os.path.dirname(os.path.abspath(__file__))]
# If there is no other, Python takes the error to mean that there is none at all.
del sys.modules[__name__]
__import__(__name__)
